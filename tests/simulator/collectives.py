"""The all-reduce, the norms and the all-gather on simulated GPUs."""

from dataclasses import dataclass, fields, replace

import torch
from support import data, scaled

from distmm.comm.group import communicator
from distmm.kernels.call import AllGatherCall, AllReduceCall, BlockScales, Norm
from distmm.kernels.chunks import DeviceGather, Transfer, gather_need
from distmm.kernels.slots import SlotLayout
from distmm.kernels.weights import Weight

from .workloads import SMALL, Output, Product, Ranks, Scatter, integers, kernel_class, stored


class Normed(Output):
    """Right to within its one rounding."""

    def check(self):
        step = torch.finfo(self.tensor.dtype).eps
        torch.testing.assert_close(
            self._whole, self._expected, rtol=step, atol=1e-5, equal_nan=True
        )


@dataclass(frozen=True)
class Reduction:
    scatter: Scatter
    steps: int = 0  # of an all-reduce; none for a reduce-scatter
    norm: str = ""
    by_block: bool = False
    packets: bool = False


@dataclass(frozen=True)
class AllGather:
    product: Product
    counts: tuple[int, ...]
    keeps: bool = False  # the gathered rows
    packets: bool = False
    scaled: bool = False  # FP8 rows, whose block scales travel with them
    other_widths: tuple[int, ...] = ()  # of a list, whose weights take turns to have a bias
    k_contiguous: bool = False  # in all weights, whose layouts are otherwise drawn


class Collectives(Ranks):
    def reserve(self, *calls):
        for call in calls:
            if isinstance(call, AllGather) and call.scaled:
                its_call = self._scaled_call(call, 0)
                need = self.kernel(its_call, packets=call.packets).specify(its_call).need
            elif isinstance(call, AllGather):
                sizes = [
                    count * call.product.k * call.product.dtype.itemsize for count in call.counts
                ]
                need = gather_need(call.product.batch, sizes, call.packets)
            else:
                layout = SlotLayout.for_call(self._reduction(call, 0), call.steps)
                need = layout._replace(packets=call.packets).need
            self.links[0].reserve("", need)

    def queue(self, call, ranks=None):
        ranks = range(len(self.gpus)) if ranks is None else ranks
        if isinstance(call, AllGather):
            return (self._scaled_gather if call.scaled else self._gather)(call, ranks)
        return self._reduce(call, ranks)

    def _reduction(self, reduction, rank):
        call = self.call(reduction.scatter, rank)
        norm = Norm(reduction.norm, 0.5) if reduction.norm else None
        signature = f"{call.signature}; steps={reduction.steps}"
        call = replace(call, norm=norm, batch_invariant=not reduction.by_block, signature=signature)
        given = {field.name: getattr(call, field.name) for field in fields(call)}
        return AllReduceCall(**given) if reduction.steps else call

    def _reduce(self, reduction, ranks):
        scatter, rng, size = reduction.scatter, self.rng, len(self.gpus)
        product, dtype = scatter.product, scatter.product.out_dtype
        operands = [product.operands(rng, product.k) for _ in range(size)]
        bias, weight, norm_bias = (integers(rng, product.n) for _ in range(3))
        total = sum((a @ b).to(scatter.wire_dtype).double() for a, b in operands)
        total = (total / (size if scatter.average else 1) + bias * product.bias).to(dtype)
        residual = integers(rng, *product.shape).to(dtype)
        outputs = []
        for rank in ranks:
            call, named = self._reduction(reduction, rank), {}

            def share(whole, call=call, rank=rank):
                return whole if reduction.steps else call.shard(whole, rank)

            if reduction.norm:
                h = share(total + residual)
                norm = torch.rms_norm if reduction.norm == "rms" else torch.layer_norm
                y = Normed(norm(h.double(), [product.n], eps=0.5) * weight + norm_bias, dtype)
                out = Output(h, dtype)
                named = {
                    "normed": y.tensor,
                    "residual": out.tensor.copy_(share(residual)),
                    "weight": weight.to(dtype),
                    "norm_bias": norm_bias.to(dtype),
                }
                outputs.append(y)
            else:
                out = Output(share(total), dtype, rng.random() < 0.7)
            outputs.append(out)
            self.kernel(call, reduction.steps, reduction.packets)(call)(
                *(stored(x, product.dtype, rng.random() < 0.5) for x in operands[rank]),
                bias.to(dtype) if product.bias else None,
                out.tensor,
                **named,
            )
        return outputs

    def _gather(self, gather, ranks):
        product, rng, outputs = gather.product, self.rng, []
        whole = integers(rng, product.batch, product.m, product.k)
        signature = f"counts={gather.counts}"
        for rank in ranks:
            own = whole.split(list(gather.counts), 1)[rank].to(product.dtype).contiguous()
            fused, kept = self._kernels[rank] is not None, None
            if gather.keeps or not fused:
                outputs.append(Output(whole.view(1, 1, -1), product.dtype))
                kept = outputs[-1].tensor.view(whole.shape)
            if not fused:
                sizes = [count * product.k * own.itemsize for count in gather.counts]
                comm = communicator(self.groups[rank])
                DeviceGather(Transfer(comm, signature, sizes, product.batch, gather.packets))(
                    own, kept
                )
                continue
            weights, scales = [], product.scales(rng)
            for i, n in enumerate((product.n, *gather.other_widths)):
                own_product, biased = replace(product, n=n), product.bias != (i % 2 == 1)
                b, bias = own_product.operands(rng, product.k)[1], integers(rng, n) * biased
                scale_b = own_product.scales(rng).get("scale_b")
                exact = whole @ b * scales["scale_a"] * scale_b if scales else whole @ b
                outputs.append(Output(exact + bias, product.out_dtype))
                b = stored(b, product.dtype, rng.random() < 0.5 or gather.k_contiguous)
                bias = bias.to(product.out_dtype) if biased else None
                weights.append(Weight(b, bias, outputs[-1].tensor, scale_b))
            call = AllGatherCall(
                **product.call_fields(rank, product.k),
                group=self.groups[rank],
                counts=gather.counts,
                by_rows=True,
                signature=signature,
                _other_widths=gather.other_widths,
            )
            first, *others = weights
            kernel = self.kernel(call, packets=gather.packets)(call)
            kernel(own, *first[:3], kept, scales.get("scale_a"), first.scale_b, others)
        return outputs

    def _scaled_call(self, gather, rank):
        """The rank without a tile has no columns."""
        n = gather.product.n if self._kernels[rank] else 0
        return AllGatherCall(
            **replace(gather.product, n=n).call_fields(rank, gather.product.k),
            group=self.groups[rank],
            counts=gather.counts,
            by_rows=True,
            signature=f"counts={gather.counts}",
            block_scales=BlockScales(128),
            _scales_travel=True,
        )

    def _scaled_gather(self, gather, ranks):
        (batch, m, _), k, rng, outputs = gather.product.shape, gather.product.k, self.rng, []
        layouts = "dense", rng.choice(data.LAYOUTS)
        a, scales, exact = scaled.operand(
            (batch, m, k), (1, 128), rng.getrandbits(9), "cpu", layouts
        )
        for rank in ranks:
            call = self._scaled_call(gather, rank)
            b, scale_b, weight = scaled.operand(
                (k, call.n), (128, 128), rank, "cpu", ["transposed"] * 2
            )
            kept = [
                Output(x.float().reshape(1, 1, -1), x.dtype) for x in (a, scales)
            ] * gather.keeps
            out = Output(exact @ weight, torch.bfloat16)
            outputs += out, *kept
            copies = [x.tensor.view(batch, m, -1) for x in kept] or (None, None)
            own, own_scales = (x.split(list(gather.counts), 1)[rank] for x in (a, scales))
            kernel = kernel_class(
                self._compiler, call.operation, self._kernels[rank] or SMALL, 0, gather.packets
            )
            kernel(call)(own, b, None, out.tensor, copies[0], own_scales, scale_b, (), copies[1])
        return outputs
