"""Random calls of `grouped_matmul`, and what they promise."""

from itertools import accumulate

import torch

import distmm
from support import data
from support.activations import assert_rounded_once, random_layer, random_rows


def offsets_of(counts, device, dtype=torch.int32):
    return torch.tensor([*accumulate(counts)], dtype=dtype, device=device)


def by_expert(a, b, counts, bias=None, alpha=1):
    """By torch, with zeros after the last expert's rows."""
    *runs, tail = a.split([*counts, len(a) - sum(counts)])
    bias = [0] * len(counts) if bias is None else bias
    products = [alpha * (rows @ x) + y for rows, x, y in zip(runs, b, bias, strict=True)]
    return torch.cat([*products, a.new_zeros(len(tail), b.shape[-1])])


def with_nan_from(row, a):
    """In place. All ones is NaN in FP8 too."""
    (a.view(torch.int8) if a.itemsize == 1 else a)[row:] = -1 if a.itemsize == 1 else torch.nan
    return a


def check_grouped(
    rng, name, counts, tail, k, n, dtype, out_dtype, device, accumulate=False, forms=(None,) * 3
):
    """`forms` are those of the two scales, and the dtype of the second."""
    used, experts = sum(counts), len(counts)
    a, scale_a, exact = random_rows(rng, (used + tail, k), dtype, device, forms[0])
    layer = random_layer(
        rng, name, (experts, k, n), dtype, out_dtype, device, *forms[1:], (experts,)
    )
    offsets = offsets_of(counts, device, rng.choice([torch.int32, torch.int64]))
    offsets = data.laid_out(offsets, rng.choice(data.LAYOUTS), device, -7)
    before = data.integers((used + tail, n), out_dtype, 1).to(device)
    out = data.laid_out(before, rng.choice(data.LAYOUTS), device, 999)
    options = layer.options | {"accumulate": accumulate, "scale_a": scale_a}
    options["strict"] = device.type == "cuda" and dtype.itemsize < 4
    assert (
        distmm.grouped_matmul(with_nan_from(used, a), layer.b, offsets, out=out, **options) is out
    )
    inputs = by_expert(exact, layer.exact, counts, layer.bias, options["alpha"])
    assert_rounded_once(out, inputs, name, before.double() * accumulate)
    assert data.surroundings_intact(out, 999)


def check_gradients(rng, counts, tail, k, n, dtype, device, biased=True):
    """Exact, on small integers. The rows past the last expert's hold NaN, in both directions."""
    used, experts = sum(counts), len(counts)
    shapes = (used + tail, k), (experts, k, n), (experts, n), (used + tail, n)
    *truth, arriving = (data.integers(x, torch.float64, i).to(device) for i, x in enumerate(shapes))
    a, b, bias, given = (
        data.laid_out(x.to(dtype), rng.choice(data.LAYOUTS), device) for x in (*truth, arriving)
    )
    leaves = [x.requires_grad_() for x in (with_nan_from(used, a), b, bias)[: 2 + biased]]
    result = distmm.grouped_matmul(a, b, offsets_of(counts, device), alpha=0.5, bias=bias)
    found = torch.autograd.grad(result, leaves, with_nan_from(used, given))
    a, b, bias = (x.requires_grad_() for x in truth)
    expected = torch.autograd.grad(by_expert(a, b, counts, bias, 0.5), truth, arriving)
    data.assert_same(list(found), [x.to(dtype) for x in expected[: 2 + biased]])


def check_bad_offsets(device, dtype=torch.int64):
    """An offset counts as no less than those before it, and as no more than M."""
    a, b = (data.integers(x, torch.bfloat16, 0).to(device) for x in ((150, 72), (5, 72, 40)))
    huge = torch.iinfo(dtype).max
    cases = {
        (-huge, 90, 20, -1, 100): (0, 90, 0, 0, 10),
        (7, huge, 3, 200, 0): (7, 143, 0, 0, 0),
        (-5, -huge, 0, -1, -huge): (0, 0, 0, 0, 0),
    }
    for ends, counts in cases.items():
        out = data.laid_out(a.new_ones(150, 40), "padded", device, 999)
        distmm.grouped_matmul(a, b, torch.tensor(ends, dtype=dtype, device=device), out=out)
        data.assert_same(out, by_expert(a.double(), b.double(), counts).to(out.dtype))
        assert data.surroundings_intact(out, 999)
