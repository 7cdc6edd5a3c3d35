"""What `moe`, `moe_all_reduce` and their backward passes share: the checks, and the call."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distmm.comm import faults
from distmm.comm.group import communicator
from distmm.core import checks, scales, shapes
from distmm.core.arguments import GROUP, Arguments, Array, Option, whole_number
from distmm.core.arrays import map_leaves
from distmm.core.operation import Given, Launch, Operation, Result, cast_to, powers_below
from distmm.core.product import WeightForms, writable
from distmm.kernels.call import (
    FP8,
    GATED,
    BlockScales,
    GroupMoeCall,
    MoeCall,
    dtype_name,
    made,
)
from distmm.kernels.experts.products import Experts, Tokens, grouped_calls
from distmm.kernels.spec import Bound
from distmm.ops.activation import NAME
from distmm.ops.grouped import broadcast_scale
from distmm.splits import ceil_div

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_OF_TOKENS = ("x", "expert_ids", "expert_weights")
_SIDES = ("in", "out")

_ARRAYS: Arguments = dict.fromkeys((*_OF_TOKENS, "w_in", "w_out"), Array(required=True))
_ARRAYS["expert_ids"] = Array(required=True, integers=True)
_KEYWORDS: Arguments = {"activation": NAME, "bias_in": Array(), "bias_out": Array()}
_KEYWORDS |= dict.fromkeys(("scale_in", "scale_out"), Array(scale=True))

EXCHANGING = _ARRAYS | {"group": GROUP} | _KEYWORDS
EXCHANGING["max_tokens"] = Option("SymInt?", whole_number, (type(None),))
ALONE = EXCHANGING | {"group": Option("", lambda name, value: value, (type(None),))}
SUMMING = _ARRAYS | {"group": GROUP} | _KEYWORDS | {"first_expert": Option("int", whole_number)}


class _Work(NamedTuple):
    flops: int


class Layer(Operation):
    weight = "w_in"

    def check_options(self, given: Given) -> None:
        x, ids, weights, w_in, w_out = (given[name] for name in _ARRAYS)
        _check_dtype("x", x, _DTYPES)
        _check_dtype("expert_ids", ids, (torch.int32, torch.int64))
        if not weights.is_floating_point():
            raise TypeError(
                f"expert_weights has dtype {dtype_name(weights.dtype)}, but must be floating-point"
            )
        dtype = x.dtype
        _check_dtype("w_in", w_in, (dtype, FP8)[: 1 + (dtype.itemsize == 2)])
        _check_dtype("w_out", w_out, (w_in.dtype,))
        self._fields: Given = {
            "device": x.device,
            "batch": 1,
            "alpha": 1.0,
            "dtype": w_in.dtype,
            "out_dtype": dtype,
            "activation": given["activation"],
            "has_bias": given["bias_in"] is not None,
            "has_bias_out": given["bias_out"] is not None,
            "first_expert": given.get("first_expert"),
        }

    def check_shapes(self, given: Given) -> None:
        tokens, top_k, hidden, experts, inner = _sizes(given)
        most, width = given.get("max_tokens"), given["w_in"].shape[2]
        if most is not None and tokens > most:
            raise ValueError(f"x has {tokens} tokens, but max_tokens is {most}")
        most = tokens if most is None or not self.collective else most
        self._sizes: Given = {"m": most, "n": hidden, "k": hidden, "top_k": top_k}
        self._sizes |= {"experts": experts, "inner": inner}
        for side, field in zip(_SIDES, ("block_scales", "block_scales_out"), strict=True):
            b = given[f"w_{side}"]
            checks.check_bias(given[f"bias_{side}"], b.shape[2], given["x"].dtype, experts, side)
            self._sizes[field] = _check_scales(given, side)
        self.products = [_Work(2 * tokens * top_k * hidden * (width + inner))]
        self.results = [Result((tokens, hidden), given["x"].dtype)]

    def call(self, group: Any) -> MoeCall:
        fields = self._fields | self._sizes | {"batch_invariant": False}
        call = made(MoeCall, fields)
        if self.collective:
            fields["batch_invariant"] = communicator(group).settings.batch_invariant
            call = made(GroupMoeCall, fields, group=group, signature=self._signature(call))
        cells = call.experts * ceil_div(call.n, 64) * ceil_div(call.width, 16)
        if max(call.rows, call.n, call.ranks * call.experts, cells) > shapes.LARGEST:
            raise ValueError(
                f"the call is too large: its {call.rows} picks, and the {cells} blocks of 64 x 16 "
                f"in w_in, may each be at most {shapes.LARGEST}"
            )
        return call

    def _signature(self, call: MoeCall) -> str:
        """The ranks of an all-reduce share only their tokens."""
        common = {"H": call.n, "k": call.top_k, "dtype": dtype_name(call.out_dtype)}
        if call.first_expert is not None:
            return faults.signature(call=self.name, tokens=call.m, **common)
        return faults.signature(
            call=self.name,
            max_tokens=call.m,
            **common,
            E=call.experts,
            I=call.inner,
            activation=call.activation,
            weights=dtype_name(FP8) if call.dtype == FP8 else None,
        )

    def bind(self, call: MoeCall, *kernels: Bound) -> Launch:
        products = grouped_calls(call, 0)
        forms = WeightForms(products[0]), WeightForms(products[-1])

        def launch(given: Given, results: list[Tensor]) -> None:
            tokens = Tokens._make(map(given.get, (*_OF_TOKENS, "arriving")))
            experts = [
                Experts(*form.of(given[f"w_{x}"], given[f"bias_{x}"], _scale_of(given, x)))
                for form, x in zip(forms, _SIDES, strict=True)
            ]
            out = results[0]
            target = out if writable(out) else out.new_empty(out.shape)
            kernels[0](tokens, *experts, [target, *self._gradients(results[1:])])
            if call.empty:
                for result in results:
                    result.zero_()
            elif target is not out:
                out.copy_(target)

        return launch

    def _gradients(self, results: list[Tensor]) -> list[Any]:
        """The further results, as a kernel takes them."""
        return results

    def smaller(self, given: Given) -> Iterator[Given]:
        for m in powers_below(self._sizes["m"]):
            fewer = {name: given[name][:m] for name in _OF_TOKENS}
            yield given | fewer | ({"max_tokens": m} if "max_tokens" in given else {})

    @classmethod
    def narrowed(cls, given: Given, dtype: torch.dtype) -> Given:
        return cast_to(given, ("x", "w_in", "w_out", "bias_in", "bias_out"), dtype)


def _check_dtype(name: str, tensor: Any, allowed: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in allowed:
        wanted = " or ".join(map(dtype_name, allowed))
        raise TypeError(f"{name} has dtype {dtype_name(tensor.dtype)}, but must be {wanted}")


def _sizes(given: Given) -> tuple[int, ...]:
    """T, k, H, E and I."""
    gated = given["activation"] in GATED
    forms = "[T, H]", "[T, k]", "[T, k]", f"[E, H, {'2' * gated}I]", "[E, I, H]"
    named = dict(zip(_ARRAYS, forms, strict=True))
    for name, form in named.items():
        if given[name].ndim != form.count(",") + 1:
            raise ValueError(f"{name} must be {form}, but has shape {list(given[name].shape)}")
    (tokens, hidden), top_k = given["x"].shape, given["expert_ids"].shape[1]
    experts, _, width = given["w_in"].shape
    inner = width // (1 + gated)
    wanted = {
        "expert_ids": (tokens, top_k),
        "expert_weights": (tokens, top_k),
        "w_in": (experts, hidden, inner * (1 + gated)),
        "w_out": (experts, inner, hidden),
    }
    for name, shape in wanted.items():
        if given[name].shape != shape:
            hint = ". For weights stored [E, N, K], pass their .mT" * name.startswith("w_")
            raise ValueError(
                f"{name} must be {named[name]} = {list(shape)}, but has shape "
                f"{list(given[name].shape)}{hint}"
            )
    return tokens, top_k, hidden, experts, inner


def _scale_of(given: Given, side: str) -> Any:
    return map_leaves(broadcast_scale, given[f"scale_{side}"])


def _check_scales(given: Given, side: str) -> BlockScales | None:
    """FP8 always has block scales here, since the tokens get theirs when they are quantised."""
    b, name, scale = given[f"w_{side}"], f"scale_{side}", given[f"scale_{side}"]
    if b.dtype != FP8 and scale is None:
        return None
    checks.check_leads_with_experts(name, scale, b.shape[0])
    halved = side == "in" and given["activation"] in GATED
    return scales.check_weight_scales(b, [_scale_of(given, side)], halved, name)[1]
