"""Random calls with an activation, and what they promise."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

import distmm
from support import data, scaled

FUNCTIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
NAMES = (*FUNCTIONS, *GATED)


def activated(x, name):
    if name not in GATED:
        return FUNCTIONS[name](x) if name else x
    gate, up = x.tensor_split(2, -1)
    return FUNCTIONS[GATED[name]](gate) * up


def assert_rounded_once(result, inputs, name, added=0):
    """`inputs` is exact. The activation may be off by a few of fp32's last places, of its input."""
    expected = activated(inputs, name) + added
    if name in (None, "relu"):
        return data.assert_same(result, expected.to(result.dtype))
    assert result.shape == expected.shape
    size = inputs.abs() if name not in GATED else torch.mul(*inputs.abs().tensor_split(2, -1))
    limits = torch.finfo(result.dtype)
    bound = limits.eps / 2 * (expected.abs() + limits.tiny) + 4e-7 * (size + expected.abs())
    assert ((result - expected).abs() <= bound).all()


class Layer(NamedTuple):
    """A weight, or a gated pair in either form, with its options."""

    b: Any
    options: dict
    exact: torch.Tensor  # the weights side by side, in float64
    bias: Any  # likewise, or zero

    def inputs(self, a):
        return self.options["alpha"] * (a @ self.exact) + self.bias


def random_layer(rng, name, shape, dtype, out_dtype, device, form=None, scale_dtype=None, lead=()):
    """The result has `shape[-1]` columns. An FP8 weight's scales take that form, or any.

    `lead` is the bias's leading dimensions.
    """
    listed = name in GATED and rng.random() < 0.5
    shape = (*shape[:-1], shape[-1] * (2 if name in GATED and not listed else 1))
    parts, biased = [], rng.random() < 0.6
    for _ in range(1 + listed):
        if dtype == scaled.FP8:
            b, scale, exact = scaled.random_operand(
                rng, shape, scaled.B_FORMS, device, form, scale_dtype
            )
        else:
            exact = data.integers(shape, torch.float64, rng.getrandbits(30)).to(device)
            layout = rng.choice([*data.LAYOUTS, "transposed"])
            b, scale = data.laid_out(exact.to(dtype), layout, device), None
        bias = data.integers((*lead, shape[-1]), out_dtype, rng.getrandbits(30)).to(device)
        present = biased and rng.random() < 0.8
        parts.append((b, scale, bias if present else None, exact, bias.double() * present))
    *each, exact, bias = zip(*parts, strict=True)
    b, scale, given_bias = (list(x) if listed else x[0] for x in each)
    options = {"alpha": rng.choice([1, -1]) / 16, "bias": given_bias, "out_dtype": out_dtype}
    options |= {"activation": name, "scale_b": scale if dtype == scaled.FP8 else None}
    return Layer(b, options, torch.cat(exact, -1), torch.cat(bias, -1))


def random_rows(rng, shape, dtype, device, form=None):
    """`a`, its scales or None, and in float64 what they stand for."""
    if dtype == scaled.FP8:
        return scaled.random_operand(rng, shape, scaled.A_FORMS, device, form)
    exact = data.integers(shape, torch.float64, rng.getrandbits(30)).to(device)
    return data.laid_out(exact.to(dtype), rng.choice(data.LAYOUTS), device), None, exact


def check_matmul(
    rng,
    name,
    a_shape,
    b_shape,
    dtype,
    out_dtype,
    device,
    accumulate=False,
    forms=(None, None, None),
):
    """`forms` are those of the two scales, and the dtype of the second."""
    a, scale_a, exact = random_rows(rng, a_shape, dtype, device, forms[0])
    layer = random_layer(rng, name, b_shape, dtype, out_dtype, device, *forms[1:])
    inputs = layer.inputs(exact)
    before = data.integers((*inputs.shape[:-1], b_shape[-1]), out_dtype, 1).to(device)
    out = data.laid_out(before, rng.choice(data.LAYOUTS), device, 999)
    strict = device.type == "cuda" and dtype.itemsize < 4
    options = layer.options | {"accumulate": accumulate, "strict": strict}
    assert distmm.matmul(a, layer.b, scale_a=scale_a, out=out, **options) is out
    assert_rounded_once(out, inputs, name, before.double() * accumulate)
    assert data.surroundings_intact(out, 999)
