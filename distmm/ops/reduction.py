"""What the reduce-scatter and the all-reduce share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from distmm.comm import faults, names
from distmm.comm.group import Group, communicator
from distmm.core import checks, shapes
from distmm.core.arguments import DTYPE, EPILOGUE, GROUP, OPERANDS, SCALES, one_of
from distmm.core.operation import Given, Launch, Operation, Result
from distmm.core.product import Feeder, Product
from distmm.kernels.call import Norm, ReduceScatterCall, accumulator, dtype_name
from distmm.kernels.spec import Bound
from distmm.ops.gradients import OfProduct

ON_GROUP = OPERANDS | {"group": GROUP}
SUM = {"op": one_of("sum", "avg")} | EPILOGUE | {"wire_dtype": DTYPE} | SCALES


class OfReduction(OfProduct):
    zeros = False
    # A gradient that is the same on every rank would need a sum that autograd can't see.
    has_second_derivative = False

    def __init__(self, given: Given, results: list[torch.Tensor]) -> None:
        super().__init__(given, results)
        self.group_name = given["group"]
        self.shape, self.device = results[0].shape, results[0].device
        if given["op"] == "avg":
            self.alpha /= names.place(self.group_name)[1]

    def __call__(self, needs: Given, saved: Sequence[Any], *arriving: Any) -> Given:
        if torch.is_grad_enabled() and not self.has_second_derivative:
            raise NotImplementedError(
                "create_graph is set, but an all-reduce, a norm and a reduction's bias have no "
                "second derivatives"
            )
        (own,) = arriving
        if own is None:  # the other ranks may have one
            own = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return self.of_sum(needs, saved, own)

    def of_sum(self, needs: Given, saved: Sequence[Any], arrived: torch.Tensor) -> Given:
        return super().__call__(needs, saved, arrived)


class Reduction(Operation):
    kind: ClassVar[type[ReduceScatterCall]]
    norm: Norm | None = None

    def __init__(self, given: Given, rank: int, size: int) -> None:
        self.product = product = Product(given)
        self._op, wire = given["op"], given["wire_dtype"]
        self._wire_dtype = checks.check_dtype("wire_dtype", wire, product.dtype, product.out_dtype)
        self._network_dtype = accumulator(product.dtype) if wire is None else wire
        self.results = [Result(self.share(given, rank, size), product.out_dtype)]
        self.flops = product.flops
        self.agreed: Given = {}  # what else the ranks' calls must have in common

    def share(self, given: Given, rank: int, size: int) -> shapes.Shape:
        """The shape of what this rank gets of the sum."""
        raise NotImplementedError

    def split(self, group: Group) -> tuple[shapes.Folding, int, shapes.Shape, Given]:
        """The folding, the axis and counts by which the ranks sum, and what they must agree on."""
        raise NotImplementedError

    def call(self, group: Any) -> ReduceScatterCall:
        comm, product, wire_dtype = communicator(group), self.product, self._wire_dtype
        self.folding, axis, counts, agreed = self.split(group)
        signature = faults.signature(
            call=self.name,
            shape=list(product.shape),
            dtype=dtype_name(product.dtype),
            op=self._op,
            alpha=None if product.alpha == 1 else product.alpha,
            bias="given" if product.has_bias else None,
            out_dtype=None if product.out_dtype == product.dtype else dtype_name(product.out_dtype),
            wire_dtype=None if wire_dtype == product.out_dtype else dtype_name(wire_dtype),
            between_nodes=dtype_name(self._network_dtype) if comm.node_by_node else None,
            b=None if self.folding.shared_b else "batched",
            **self.agreed,
            **agreed,
        )
        return self.kind(
            **product.fields(self.folding),
            batch_invariant=comm.settings.batch_invariant,
            group=group,
            axis=axis,
            counts=counts,
            average=self._op == "avg",
            wire_dtype=wire_dtype,
            network_dtype=self._network_dtype,
            norm=self.norm,
            signature=signature,
        )

    def bind(self, call: ReduceScatterCall, *kernels: Bound) -> Launch:
        return Feeder(call, self.folding, *kernels).launch
