"""The norms', the all-gather's and FP8's bad arguments get an error that names them."""

import math

import pytest
import torch
from support.machine import DEVICE

import distmm

FP8 = torch.float8_e4m3fn


def ones(*shape, dtype=torch.float32, device=DEVICE):
    return torch.ones(shape, device=device).to(dtype)


def fp8(**others):
    return {"a": ones(4, 6, dtype=FP8), "b": ones(6, 8, dtype=FP8), **others}


# Each changes a good call of a [4, 6] by a [6, 8].
SCALES = [
    (TypeError, "scale_a is for float8_e4m3fn operands", lambda: {"scale_a": 2.0}),
    (TypeError, "scale_b has dtype float16", lambda: fp8(scale_b=ones(8, dtype=torch.float16))),
    (ValueError, r"scale_a has shape \[1, 6\]", lambda: fp8(scale_a=ones(1, 6))),
    (ValueError, r"scale_b has shape \[6, 1\]", lambda: fp8(scale_b=ones(6, 1))),
    (ValueError, "scale_b is on device meta", lambda: fp8(scale_b=ones(8, device="meta"))),
    (TypeError, "scale_a must be a plain torch tensor", lambda: fp8(scale_a="2")),
    (TypeError, "out_dtype is float8_e4m3fn", lambda: fp8(out_dtype=FP8)),
    (TypeError, "bias has dtype float8_e4m3fn", lambda: fp8(bias=ones(8, dtype=FP8))),
]
NORM = [
    (ValueError, "norm must be", lambda: {"norm": "batch"}),
    (ValueError, "eps must be finite", lambda: {"eps": -1}),
    (ValueError, "eps must be finite", lambda: {"eps": math.nan}),
    (TypeError, "eps must be a real", lambda: {"eps": "small"}),
    (TypeError, "weight must be a plain torch tensor", lambda: {"weight": None}),
    (ValueError, r"weight must have shape \[8\]", lambda: {"weight": ones(4)}),
    (TypeError, "weight has dtype float64", lambda: {"weight": ones(8, dtype=torch.float64)}),
    (ValueError, "norm_bias is on device meta", lambda: {"norm_bias": ones(8, device="meta")}),
    (ValueError, r"residual must have shape \[4, 8\]", lambda: {"residual": ones(8)}),
    (TypeError, "residual has dtype int32", lambda: {"residual": ones(4, 8, dtype=torch.int32)}),
    (TypeError, "out must be a pair", lambda: {"out": ones(4, 8)}),
    (ValueError, "out overlaps y", lambda: {"out": (ones(4, 8),) * 2}),
    (ValueError, "overlaps residual", lambda: {"residual": (x := ones(4, 8)), "out": (x, None)}),
    (
        ValueError,
        "overlaps residual",
        lambda: {"residual": (x := ones(5, 8))[1:], "out": (None, x[:4])},
    ),
    (
        TypeError,
        "a norm takes real numbers",
        lambda: {"a": ones(4, 6, dtype=torch.complex64), "b": ones(6, 8, dtype=torch.complex64)},
    ),
]
GATHER = [
    (ValueError, r"a must be \[\.\.\., M, K\]", lambda: {"a": ones(6)}),
    (ValueError, "gather_dim is 2", lambda: {"gather_dim": 2}),
    (TypeError, "gather_dim must be an integer", lambda: {"gather_dim": "rows"}),
    (ValueError, "counts has 2 entries", lambda: {"counts": [2, 2]}),
    (ValueError, r"counts is \[3\]", lambda: {"counts": [3]}),
    (ValueError, "differ in K: 6 and 8", lambda: {"b": [ones(6, 8), ones(8, 6)]}),
    (ValueError, "b is an empty list", lambda: {"b": []}),
    (TypeError, "b must be a plain torch tensor", lambda: {"b": [ones(6, 8), None]}),
    (TypeError, "bias must be a list", lambda: {"b": [ones(6, 8)], "bias": ones(8)}),
    (TypeError, "out must be a list", lambda: {"out": [ones(4, 8)]}),
    (ValueError, "bias has 1 entries", lambda: {"b": [ones(6, 8)] * 2, "bias": [ones(8)]}),
    (ValueError, r"overlaps out\[0\]", lambda: {"b": [ones(6, 8)] * 2, "out": [ones(4, 8)] * 2}),
    (ValueError, "scale_a can't be gathered along K", lambda: fp8(scale_a=2, gather_dim=-1)),
    (ValueError, "too large", lambda: {"a": ones(1, 6).expand(2**29, 6)}),
]
NORMS = (distmm.matmul_reduce_scatter_norm, distmm.matmul_all_reduce_norm)
PLAIN = (distmm.matmul, distmm.matmul_reduce_scatter, distmm.matmul_all_reduce)
CASES = [
    *(
        (function, *case)
        for function in (*PLAIN, *NORMS, distmm.all_gather_matmul)
        for case in SCALES
    ),
    *((function, *case) for function in NORMS for case in NORM),
    *((distmm.all_gather_matmul, *case) for case in GATHER),
    (NORMS[0], ValueError, "scatter_dim is -1, which is N", lambda: {"scatter_dim": -1}),
]


@pytest.fixture(scope="module")
def group():
    with distmm.init(device=DEVICE) as opened:
        yield opened


@pytest.mark.parametrize(
    ("function", "error", "message", "changes"),
    CASES,
    ids=[f"{case[0].__name__}: {case[2]}" for case in CASES],
)
def test_a_bad_argument_is_named_and_the_group_goes_on(group, function, error, message, changes):
    good = {"a": ones(4, 6), "b": ones(6, 8)}
    if function is not distmm.matmul:
        good["group"] = group
    if function in NORMS:
        good["weight"] = ones(8)
    with pytest.raises(error, match=message):
        function(**good | changes())
    result = function(**good)
    assert ((result[1] if function in NORMS else result) == 6).all()


@pytest.mark.parametrize("scale_a", [2, ones(1, 1, 1) * 2, ones(4) * 2, ones(4, 1) * 2], ids=str)
def test_the_forms_of_a_scale(scale_a):
    result = distmm.matmul(**fp8(scale_a=scale_a, scale_b=ones(8) / 4))
    assert result.dtype == torch.bfloat16 and (result == 3).all()


def test_a_kernel_that_knows_no_fp8_is_passed_over(registry):
    @distmm.register("matmul", type="cpu")
    class Sevens:
        def __init__(self, call):
            pass

        def __call__(self, a, b, bias, out):
            out.fill_(7)

    a, b = ones(4, 6, device="cpu"), ones(6, 8, device="cpu")
    assert (distmm.matmul(a, b) == 7).all()
    assert (distmm.matmul(a.to(FP8), b.to(FP8)) == 6).all()
