"""Runs an all-gather's kernels: the gather and the weights in its launch, and then the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from distmm.core import scales, shapes
from distmm.core.operation import Given
from distmm.core.product import Feeder
from distmm.core.weights import each_product
from distmm.kernels.call import AllGatherCall, MatmulCall
from distmm.kernels.quantize import quantized
from distmm.kernels.spec import Bound


class Roles(NamedTuple):
    """Of a list's weights, by their places in it."""

    lead: int | None  # the gather's own `b`
    joiners: list[int]  # which share its launch
    others: dict[int, MatmulCall]  # those, and the ones that follow as matmuls
    foldings: list[shapes.Folding]


class GatherLaunch:
    def __init__(
        self,
        call: AllGatherCall,
        roles: Roles,
        whole: shapes.Shape,
        dim: int,
        returns_gathered: bool,
        scales_each: int,
        kernels: Sequence[Bound],
    ) -> None:
        """`whole` is the gathered shape, and `scales_each` of `a`'s scales are sent for a row."""
        self._gather, *others = kernels
        self._call, self._whole, self._lead = call, whole, roles.lead
        self._returns_gathered, self._scales_each = returns_gathered, scales_each
        self._keeps = call.keeps_input or any(x.keeps_input for x in roles.others.values())
        self._rows = (*(call.batch,) * (call.batch != 1), call.m)

        def in_gather(i: int, its_call: MatmulCall) -> Feeder:
            return Feeder(its_call, shapes.fold_gathered(roles.foldings[i], dim), self._gather)

        self._joiners = {i: in_gather(i, roles.others[i]) for i in roles.joiners}
        self._followers: dict[int, Feeder] = {}
        for i, other in roles.others.items():
            if i not in self._joiners:
                follower = Feeder(other, roles.foldings[i], others.pop(0))
                self._followers |= {} if other.empty else {i: follower}
        self._join_scales = others.pop() if others else None
        if roles.lead is not None:
            self._leader = in_gather(roles.lead, call)

    def launch(self, given: Given, results: list[Tensor]) -> None:
        call, lead = self._call, self._lead
        named: dict[str, Any] = {}
        all_scales = None
        if self._scales_each:
            given, all_scales = self._with_scales(given)
            if all_scales is not None and call._scales_travel:
                named["gathered_scales"] = all_scales.view(*self._rows, self._scales_each)
        a = given["a"]
        weights = [given] if isinstance(given["b"], Tensor) else each_product(given)
        gathered = results[-1] if self._returns_gathered else None
        if gathered is None and self._followers:
            gathered = a.new_empty(self._whole)
        folded = gathered if gathered is None else gathered.view(*self._rows, call.k)
        kept = (
            [{"kept": x} for x in results[len(weights) :]] if self._keeps else [{}] * len(weights)
        )
        if lead is None:
            own = a.reshape(*self._rows[:-1], call.counts[call.group.rank], call.k)
            out = a.new_empty(*self._rows, 0, dtype=call.out_dtype)
            self._gather(own, a.new_empty(call.k, 0), None, out, gathered=folded)
        else:
            joiners = self._joiners.items()
            if joiners:
                named["others"] = [feeder.weight(weights[i], results[i]) for i, feeder in joiners]
            self._leader.feed(weights[lead], results[lead], gathered=folded, **named, **kept[lead])
            for (i, feeder), weight in zip(joiners, named.get("others", ()), strict=True):
                feeder.write_back(results[i], weight.out)
        for i, feeder in self._followers.items():
            feeder.feed(weights[i] | {"a": gathered, "scale_a": all_scales}, results[i], **kept[i])

    def _with_scales(self, given: Given) -> tuple[Given, Tensor | None]:
        """The gather's arguments, with `a` in FP8, and the scales of all rows if any are needed."""
        a, own, each = given["a"], given["scale_a"], self._scales_each
        if a.dtype != self._call.dtype:
            a, own = quantized(a)
        own, whole = scales.for_rows(own, (*a.shape[:-1], each), a.device), None
        if self._join_scales or self._followers:
            whole = own.new_empty(*self._whole[:-1], each)
        if self._join_scales:
            self._join_scales(own, whole)
        return given | {"a": a, "scale_a": whole if self._join_scales else own}, whole
