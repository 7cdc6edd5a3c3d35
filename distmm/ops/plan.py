"""A checked call with its kernel, kept so that a repeat skips the checking and the selecting."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from distmm.kernels.call import MatmulCall
from distmm.ops.arguments import check_out
from distmm.ops.shapes import Folding

Tensor = torch.Tensor
Kernel = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]

_KEPT_PLANS = 1024


class Plan:
    def __init__(self, call: MatmulCall, folding: Folding, rank: int, kernel: Kernel) -> None:
        self._folding = folding
        self._rank = rank
        self._kernel = kernel
        self._shape, self._dtype, self._device = folding.result, call.out_dtype, call.device
        self._flat = len(folding.product) == 2

    def result(self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        if out is None:
            return torch.empty(self._shape, dtype=self._dtype, device=self._device)
        check_out(out, self._shape, self._dtype, {"a": a, "b": b, "bias": bias})
        return out

    def run(self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
        """Hand the kernel its tensors in the forms that docs/kernels.md promises."""
        folding, folded = self._folding, out
        if not self._flat:
            a, b = folding.fold_a(a), folding.fold_b(b)
            folded = folding.fold_result(out, self._rank)
        if folded.stride(-1) != 1 or folded.is_conj() or folded.is_neg():
            folded = torch.empty(folded.shape, dtype=self._dtype, device=self._device)
        if bias is not None and (
            bias.dtype != self._dtype or bias.stride(0) != 1 or bias.is_conj()
        ):
            bias = torch.empty(bias.shape, dtype=self._dtype, device=self._device).copy_(bias)
        self._kernel(a, b, bias, folded)
        if folded is not out and folded.data_ptr() != out.data_ptr():
            folding.unfold_into(out, folded)


def find(plans: dict[Hashable, Plan], key: Any) -> Plan | None:
    try:
        return plans.get(key)
    except TypeError:  # an unhashable argument, which the checks will name
        return None


def keep(plans: dict[Hashable, Plan], key: Any, plan: Plan) -> Plan:
    if len(plans) >= _KEPT_PLANS:
        plans.clear()
    plans[key] = plan
    return plan
