"""FP8 operands with scales of every form, whose products fp32 holds exactly."""

import torch

from support import data

FP8, FP32 = torch.float8_e4m3fn, torch.float32
SCALE_DTYPES = (FP32, torch.bfloat16, torch.float8_e8m0fnu)
# The rows and columns that share a scale. None is all of them.
A_FORMS = {"tensor": (None, None), "rows": (1, None), "blocks": (1, 128)}
B_FORMS = {"tensor": (None, None), "columns": (None, 1), "blocks": (128, 128), "strips": (128, 1)}


def as_bytes(tensor, layout, device):
    """`data.laid_out` for one-byte dtypes. All ones is NaN in both."""
    return data.laid_out(tensor.view(torch.uint8), layout, device, 0xFF).view(tensor.dtype)


def operand(shape, block, seed, device, layouts=("dense", "dense"), dtype=FP32):
    """The values, their scales, and in float64 what they stand for."""
    *batch, rows, cols = shape
    sides = [
        1 if side is None else -(-n // side) for n, side in zip(shape[-2:], block, strict=True)
    ]
    values = data.integers(shape, FP32, seed)
    scales = 2 ** data.integers((*batch, *sides), FP32, seed + 1).clamp(-2, 2)
    if dtype.itemsize > 1:
        scales *= data.integers(scales.shape, FP32, seed + 2).clamp(-1, 0) * 2.5 + 1
    factors = scales.double()
    for dim, length, side in zip((-2, -1), (rows, cols), block, strict=True):
        factors = factors.repeat_interleave(side or length, dim).narrow(dim, 0, length)
    lay_out = as_bytes if dtype.itemsize == 1 else data.laid_out
    return (
        as_bytes(values.to(FP8), layouts[0], device),
        lay_out(scales.to(dtype), layouts[1], device),
        (values * factors).to(device),
    )


def random_operand(rng, shape, forms, device, form=None, dtype=None):
    block, dtype = forms[form or rng.choice([*forms, "blocks"])], dtype or rng.choice(SCALE_DTYPES)
    layouts = rng.choices(data.LAYOUTS, k=2)
    return operand(shape, block, rng.getrandbits(30), device, layouts, dtype)


def quantized(x, block=(1, 128)):
    """What `distmm.quantize` promises, block by block."""
    high, wide = block
    wide_x = x.detach().cpu().float()
    q = torch.empty(x.shape, dtype=FP8)
    scales = torch.empty(*x.shape[:-2], -(-x.shape[-2] // high), -(-x.shape[-1] // wide))
    for j in range(scales.shape[-1] if x.numel() else 0):
        cols = slice(j * wide, (j + 1) * wide)
        most = wide_x[..., cols].abs().amax(-1)
        most = torch.stack([rows.amax(-1) for rows in most.split(high, -1)], -1)
        scales[..., j] = (most.double() / 448).float()
        divisor = scales[..., j].repeat_interleave(high, -1)[..., : x.shape[-2], None]
        quotient = wide_x[..., cols].double() / torch.where(divisor == 0, 1, divisor)
        q[..., cols] = quotient.float().clamp(-448, 448).to(FP8)
    return q.to(x.device), scales.to(x.device)


def assert_same_pair(found, expected):
    assert [x.dtype for x in found] == [FP8, FP32]
    for one, other in zip(found, expected, strict=True):
        data.assert_same(one.float(), other.float())
