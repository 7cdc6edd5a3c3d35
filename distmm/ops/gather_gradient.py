"""The backward pass of `all_gather_matmul`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distmm.comm import names
from distmm.core import shapes
from distmm.core.operation import Given
from distmm.core.weights import is_gated
from distmm.kernels.fallback.activations import of_inputs
from distmm.ops.gradients import OfList


class OfGather(OfList):
    """All that reaches the gathered `a` is joined along K, for one reduce-scatter."""

    def __init__(self, given: Given, results: list[Tensor]) -> None:
        super().__init__(given, results)
        self.group_name, self.returns_gathered = given["group"], given["return_gathered"]
        self.split = given["gather_dim"], given["counts"]

    def saved(self, given: Given, results: list[Tensor]) -> list[Tensor | None]:
        a = results[-1] if self.returns_gathered else given["a"]
        return [a if any(b.requires_grad for b in given["b"]) else None, *given["b"]]

    def __call__(self, needs: Given, saved: Sequence[Any], *arriving: Any) -> Given:
        (a, *weights), results = saved, arriving
        own = tuple(self.a_shape)
        dim, counts = shapes.check_gather(own, *self.split, *names.place(self.group_name))
        self.among = self.group_name, dim, counts
        *_, k = self.shape = (*own[:dim], sum(counts), *own[dim + 1 :])
        if any(needs["b"]) and not self.returns_gathered:
            _, a = torch.ops.distmm.all_gather_matmul(a, [a.new_empty(k, 0)], *self.among, True)
        found = self.of_weights(needs, a, weights, results)
        pairs = zip(weights, results, strict=False)
        terms = [(result.to(self.dtype), b.mH) for b, result in pairs if result is not None]
        if needs["a"]:
            of_gathered = results[-1] if self.returns_gathered else None
            found["a"] = self._of_a(terms, of_gathered, weights[0])
        return found

    def _of_a(self, terms: list[tuple[Tensor, Tensor]], of_gathered: Any, like: Tensor) -> Any:
        alpha, k = self.alpha, self.shape[-1]
        if of_gathered is not None:
            terms = [(g, b * alpha if alpha != 1 else b) for g, b in terms]
            terms.append((of_gathered, torch.eye(k, dtype=like.dtype, device=like.device)))
            alpha = 1.0
        if not terms:  # the other ranks may have some
            terms = [(like.new_empty(*self.shape[:-1], 0), like.new_empty(0, k))]
        gs, bs = zip(*(self._unbroadcast(*term) for term in terms), strict=True)
        g, b = gs[0], bs[0]
        if len(terms) > 1:
            batch = torch.broadcast_shapes(*(b.shape[:-2] for b in bs))
            g, b = torch.cat(gs, -1), torch.cat([b.expand(*batch, -1, -1) for b in bs], -2)
        return torch.ops.distmm.matmul_reduce_scatter(g, b, *self.among, "sum", alpha)

    def _unbroadcast(self, g: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Moves the dimensions along which `a` was broadcast into K, so `g @ b` sums over them."""
        if g.shape[:-1] == self.shape[:-1]:
            return g, b
        *batch, m, n = g.shape
        padded = (1,) * (g.ndim - len(self.shape)) + self.shape
        summed = [i for i, size in enumerate(batch) if padded[i] != size]
        kept = [i for i in range(len(batch)) if i not in summed]
        depth = math.prod([batch[i] for i in summed]) * n
        g = g.permute(*kept, -2, *summed, -1).reshape(*self.shape[:-2], m, depth)
        b = b.expand(*batch, -1, -1).permute(*kept, *summed, -2, -1)
        return g, b.reshape(*self.shape[:-2], depth, self.shape[-1])


class OfActivatedGather(OfGather):
    """The results are the activations, then their inputs, and then any gathered `a`."""

    def __init__(self, given: Given, results: list[Tensor]) -> None:
        super().__init__(given, results)
        self._name, weights = given["activation"], len(given["b"])
        self._count, self._weights_each = (1, weights) if is_gated(given) else (weights, 1)

    def saved(self, given: Given, results: list[Tensor]) -> list[Tensor | None]:
        return [*results[self._count : 2 * self._count], *super().saved(given, results)]

    def __call__(self, needs: Given, saved: Sequence[Any], *arriving: Any) -> Given:
        count, parts = self._count, []
        for i, kept in enumerate(saved[:count]):
            parts += of_inputs(
                self._name, kept, arriving[i], arriving[count + i], self._weights_each
            )
        return super().__call__(needs, saved[count:], *parts, *arriving[2 * count :])
