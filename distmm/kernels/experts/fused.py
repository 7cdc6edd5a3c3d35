"""`moe` and its backward pass, as launches of which none waits for the host."""

import threading
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from distmm.jit import driver
from distmm.jit.build import Build
from distmm.kernels.architecture import Architecture, Traits, with_traits
from distmm.kernels.call import (
    FP8,
    SCALE_BLOCK,
    BlockScales,
    GroupMoeCall,
    MoeCall,
    default_out_dtype,
)
from distmm.kernels.experts import matmuls
from distmm.kernels.experts.hidden import QuantizeHidden, ThroughActivation, hidden_build
from distmm.kernels.experts.products import (
    BY_TOKEN,
    Experts,
    Results,
    Tokens,
    grouped_calls,
    outer_calls,
    outer_operands,
)
from distmm.kernels.experts.routing import Mail, Router, routing_builds, summable
from distmm.kernels.experts.windows import within_limit
from distmm.kernels.local_writer import built_in
from distmm.kernels.spec import KernelSpec, LinkKernel
from distmm.kernels.tensors import padded_like
from distmm.splits import ceil_div

# Up to so many bytes, the dispatch sends all of a rank's tokens, and the matmul pulls none.
_PUSHED_BYTES = 2 << 20
# By whether each of the two operands is gathered from the tokens.
_OUTER_KERNELS = {
    (True, False): matmuls.TokensFirstOuter,
    (False, True): matmuls.OuterOfTokens,
    (False, False): matmuls.OuterOfRoutes,
}


class FusedMoe(LinkKernel):
    architecture: ClassVar[Architecture]

    @classmethod
    def declines(cls, call: MoeCall) -> str | None:
        if not cls.architecture.gathers_rows:
            return "its mainloop can't gather tokens"
        if not (call.experts and call.inner and call.top_k):
            return "it needs experts that have columns, and tokens that pick some"
        unlinked = isinstance(call, GroupMoeCall) and super().declines(call)
        return unlinked or cls.architecture.declines(call)

    @classmethod
    def specify(cls, call: MoeCall) -> KernelSpec:
        return within_limit(call, cls._specify_whole)

    @classmethod
    def _specify_whole(cls, call: MoeCall) -> KernelSpec:
        def specified(kernel: Any, product: Any) -> KernelSpec:
            spec: KernelSpec = kernel.on(cls.architecture, call.ranks, cls.forced_tile).specify(
                product
            )
            return spec

        *first, last = grouped_calls(call, call.rows)
        parts = [specified(matmuls.FromTokens, x) for x in first]
        parts.append(specified(matmuls.ToSlots, last))
        if call.wanted is not None:
            parts.append(ThroughActivation.specify(call))
            gathered = outer_operands(
                call, x=True, inputs=False, hidden=False, arriving=True, ones=False, weights=False
            )
            outers = zip(gathered, outer_calls(call, call.rows), strict=True)
            parts += [specified(_OUTER_KERNELS[pair], outer) for pair, outer in outers if outer]
        elif call.dtype == FP8:
            parts.append(QuantizeHidden.specify(call))
        alone = not isinstance(call, GroupMoeCall)
        builds = routing_builds(call.out_dtype, call.dtype == FP8, alone)
        routing = (KernelSpec(Router, call, build) for build in builds)
        spec = KernelSpec(cls, call, parts=(*parts, *routing))
        return spec if alone else spec._replace(need=cls._mail(call).need(call))

    @classmethod
    def _mail(cls, call: MoeCall) -> Mail:
        sent = call.m * min(call.top_k, call.ranks) * call.n * call.dtype.itemsize
        pushes = sent <= _PUSHED_BYTES if cls.forced_packets is None else cls.forced_packets
        return Mail.of(call, call.ranks > 1 and not pushes)

    @classmethod
    def builds(cls, operation: str, dtype: torch.dtype, ranks: int) -> Iterator[Build]:
        """For SwiGLU's forward pass."""
        if not cls.architecture.gathers_rows:
            return
        out, scales = default_out_dtype(dtype), BlockScales(SCALE_BLOCK) if dtype == FP8 else None
        first, last = (
            with_traits(cls.architecture, Traits(scales, x, True)) for x in (True, False)
        )
        for tile in cls.architecture.tiles(dtype, "grouped_matmul"):
            yield matmuls.from_tokens_build(first, dtype, tile, built_in(out, False, "swiglu"))
            yield matmuls.to_slots_build(last, dtype, out, tile)
        for alone in (True, False):
            yield from routing_builds(out, dtype == FP8, alone)
        yield from [hidden_build(out, None)] * (dtype == FP8)

    @classmethod
    def pushed_experts(cls, spec: KernelSpec) -> int:
        """All, or those of the first wave of tiles, which has nothing to hide a pull behind."""
        call: MoeCall = spec.call
        tile, sms = spec.parts[0].tile, spec.parts[0].sms
        if tile is None or not cls._mail(call).pulls:
            return call.experts
        tiles = tile.units(1, ceil_div(call.m * call.top_k, call.experts), call.width)
        return ceil_div(sms, tiles) if cls.forced_packets is None else 1

    def _bind(self, spec: KernelSpec) -> None:
        self._parts = [part.bind() for part in spec.parts if part.kernel is not Router]
        self._gpu, self._lock = driver.gpu(self._call.device.index), threading.Lock()
        self._router = Router(self._call, self._mail(self._call), self.pushed_experts(spec))

    def __call__(self, tokens: Tokens, first: Experts, last: Experts, results: Results) -> None:
        out, steps = results[0], self._forward if tokens.arriving is None else self._backward
        with self._lock, self._gpu.current():
            self._router.reserve()
            steps(tokens, first, last, target := summable(out), *results[1:])
        if target is not out:
            out.copy_(target)

    def _new_rows(self, x: Tensor, cols: int) -> Tensor:
        return padded_like(x.new_empty(()).expand(self._call.rows, cols))

    def _forward(self, tokens: Tokens, first: Experts, last: Experts, out: Tensor) -> None:
        call, (from_tokens, to_slots, *quantize) = self._call, self._parts
        hidden, scales = self._new_rows(out, call.inner), last.scales
        if quantize:
            blocks = ceil_div(call.inner, SCALE_BLOCK)
            scales["scale_a"] = out.new_empty(call.rows, blocks, dtype=torch.float32)
        routed = self._router.dispatch(tokens)
        from_tokens(routed, first.b, first.bias, hidden, **first.scales)
        rows: Any = quantize[0](routed, hidden, scales["scale_a"]) if quantize else hidden
        to_slots(rows, last.b, last.bias, routed, offsets=routed.offsets, **scales)
        self._router.combine(out)

    def _backward(self, tokens: Tokens, first: Experts, last: Experts, *results: Any) -> None:
        """It makes the activation's input again, which would else be kept for the worst routing."""
        call, (of_tokens, of_arriving, to_slots, through, *outers) = self._call, self._parts
        inputs, hidden = (self._new_rows(tokens.x, n) for n in (call.width, call.inner))
        columns: Any = self._new_rows(tokens.x, 16) if any(call.wanted[2:]) else None
        routed = self._router.dispatch(tokens)
        of_tokens(routed, first.b, first.bias, inputs)
        of_arriving(routed.gradients, last.b.mT, None, hidden)
        through(routed, inputs, hidden, columns, last.bias)
        to_slots(inputs, first.b.mT, None, routed, offsets=routed.offsets)
        ones, weights = (None, None) if columns is None else (columns[:, :1], columns[:, 8:9])
        x, arriving = routed.landed, routed.gradients
        pairs = outer_operands(call, x, inputs, hidden, arriving, ones, weights)
        wanted = [x for x in zip(pairs, results[BY_TOKEN:], strict=True) if x[1] is not None]
        for outer, (pair, result) in zip(outers, wanted, strict=True):
            outer(*pair, None, result, offsets=routed.offsets)
        self._router.combine(*results)
