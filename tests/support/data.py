"""Operands, their layouts in memory, and what the operations promise for them."""

import torch

LAYOUTS = ("dense", "transposed", "padded", "offset", "stepped")


def integers(shape, dtype, seed):
    """Small enough that every product and sum is exact in fp32."""
    generator = torch.Generator().manual_seed(seed)
    parts = torch.randint(-3, 4, (2 if dtype.is_complex else 1, *shape), generator=generator)
    return (torch.complex(*parts.float()) if dtype.is_complex else parts[0]).to(dtype)


def normal(shape, dtype, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def laid_out(tensor, layout, device, filler=torch.nan):
    """The same values on the device, inside a buffer that is otherwise `filler`."""
    *outer, cols = tensor.shape

    def buffer(*shape):
        return torch.full(shape, filler, dtype=tensor.dtype, device=device)

    if layout == "transposed" and outer:
        view = buffer(*outer[:-1], cols, outer[-1]).mT
    elif layout == "padded":  # rows that TMA can address, with room around them
        view = buffer(*outer, (cols + 23) // 8 * 8)[..., 8 : 8 + cols]
    elif layout == "offset":
        view = buffer(*outer, cols + 3)[..., 1 : 1 + cols]
    elif layout == "stepped":
        view = buffer(*outer, 2 * cols)[..., ::2]
    else:
        view = buffer(*outer, cols)
    return view.copy_(tensor)


def surroundings_intact(view, filler):
    """Whether nothing but the view's own elements has changed in its buffer."""
    whole = view.new_empty(0).set_(view.untyped_storage()).clone()
    whole.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(filler)
    return bool((whole == filler).all())


def exact(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def promised_sum(operands, *, op="sum", alpha=1, bias=None, wire_dtype=None, out_dtype=None):
    """Each partial rounded to the wire dtype, summed in fp32 or fp64, and rounded once."""
    dtype = operands[0][0].dtype
    out_dtype = out_dtype or dtype
    wide = torch.promote_types(dtype, torch.float32)
    total = sum(
        (alpha * (exact(a) @ exact(b))).to(wire_dtype or out_dtype).to(wide) for a, b in operands
    )
    if op == "avg":
        parts = torch.view_as_real(total) if total.is_complex() else total
        parts /= parts.new_full((), len(operands))
    return (total if bias is None else total + bias).to(out_dtype)


def promised_product(a, b, **options):
    """With no partial to round."""
    return promised_sum([(a, b)], wire_dtype=exact(a).dtype, **options)


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def assert_as_accurate(result, torchs, truth):
    """No further from the float64 truth than twice torch's own result in the same dtype."""
    assert result.shape == truth.shape
    if truth.numel():
        assert (result - truth).abs().max() <= 2 * (torchs - truth).abs().max()
