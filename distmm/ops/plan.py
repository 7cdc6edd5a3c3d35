"""A checked call with its kernel, kept so that a repeat skips the checking and the selecting."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, TypeVar

import torch

from distmm.comm import faults
from distmm.comm.group import Team
from distmm.comm.memory import SharingError
from distmm.kernels.call import FP8, MatmulCall, accumulator
from distmm.ops.arguments import check_out
from distmm.ops.shapes import Folding

Tensor = torch.Tensor
Kernel = Callable[..., None]
_Plan = TypeVar("_Plan")

_KEPT_PLANS = 1024


class Plan:
    """Hands a kernel its tensors in the forms that docs/kernels.md promises."""

    def __init__(self, call: MatmulCall, folding: Folding, rank: int, kernel: Kernel) -> None:
        self.call = call
        self.kernel = kernel
        self._folding = folding
        self._rank = rank
        self._shape, self._dtype, self._device = folding.result, call.out_dtype, call.device
        self._flat, self._scaled = len(folding.product) == 2, call.dtype == FP8
        # Whether the kernel takes `a`, `b` and a new result as they are, with no need of `run`.
        self.direct = self._flat and not self._scaled and not call.has_bias
        # Microseconds faster than torch.empty with keywords.
        self.allocate = partial(
            torch.empty(0, dtype=self._dtype, device=self._device).new_empty, *self._shape
        )

    def result(self, out: Tensor | None, **inputs: Tensor | None) -> Tensor:
        if out is None:
            return self.allocate()
        check_out(out, self._shape, self._dtype, inputs)
        return out

    def run(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        out: Tensor,
        scale_a: Tensor | None = None,
        scale_b: Tensor | None = None,
        **named: Any,
    ) -> None:
        if self._scaled:
            named["scale_a"], named["scale_b"] = self._folding.fold_scales(a, b, scale_a, scale_b)
        if not self._flat:
            a, b = self._folding.fold_a(a), self._folding.fold_b(b)
        folded = self._writable(out)
        self.kernel(a, b, None if bias is None else dense(bias, self._dtype), folded, **named)
        if folded is not out:
            self._write_back(out, folded)

    def _writable(self, out: Tensor) -> Tensor:
        folded = out if self._flat else self._folding.fold_result(out, self._rank)
        if folded.stride()[-1] != 1 or folded.is_conj() or folded.is_neg():
            return torch.empty(folded.shape, dtype=self._dtype, device=self._device)
        return folded

    def _write_back(self, out: Tensor, folded: Tensor) -> None:
        if folded is not out and folded.data_ptr() != out.data_ptr():
            self._folding.unfold_into(out, folded)


class NormPlan(Plan):
    def run_norm(
        self,
        normed: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        norm_bias: Tensor | None,
        **others: Any,
    ) -> None:
        narrow = all(x is None or x.dtype == self._dtype for x in (weight, norm_bias))
        dtype = self._dtype if narrow else accumulator(self.call.dtype)
        if residual is not None:
            residual = self._folding.fold_result(residual, self._rank).to(self._dtype)
        folded = self._writable(normed)
        self.run(
            **others,
            normed=folded,
            residual=residual,
            weight=dense(weight, dtype),
            norm_bias=None if norm_bias is None else dense(norm_bias, dtype),
        )
        self._write_back(normed, folded)


def dense(vector: Tensor, dtype: torch.dtype) -> Tensor:
    if (
        vector.dtype == dtype
        and vector.stride(0) == 1
        and not (vector.is_conj() or vector.is_neg())
    ):
        return vector
    return torch.empty(vector.shape, dtype=dtype, device=vector.device).copy_(vector)


def attempt(
    team: Team, results: Iterable[Tensor], fresh: bool, step: Kernel, args: tuple[Any, ...] = ()
) -> bool:
    """Take a collective step, for the first time if `fresh`.

    Returns False if the ranks have lost their link instead, and must all make the call again.
    """
    try:
        if fresh:
            team.rehearse(step, args)
        team.run(step, args)
    except SharingError as error:
        team.fall_back(str(error), warn=True)
        return False
    except faults.FAULTS:
        for result in results:
            result.fill_(math.nan)
        raise
    return True


def find(plans: dict[Hashable, _Plan], key: Any) -> _Plan | None:
    try:
        return plans.get(key)
    except TypeError:  # an unhashable argument, which the checks will name
        return None


def keep(plans: dict[Hashable, Any], key: Any, plan: _Plan) -> _Plan:
    if len(plans) >= _KEPT_PLANS:
        plans.clear()
    plans[key] = plan
    return plan
