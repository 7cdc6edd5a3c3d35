"""Products, sums and norms by torch, rounded as the operations promise."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, starmap
from typing import Any

import torch
from torch import Tensor

from distmm.kernels.call import (
    SCALE_BLOCK,
    Bias,
    ReduceScatterCall,
    accumulator,
    changed,
    with_batch,
)

# BLAS picks its algorithm from the shape, so batch-invariant products all have this many rows.
_INVARIANT_ROWS = 64
# The sum goes through the cache in blocks of about this many elements.
_CPU_BLOCK = 1 << 16
# With Intel's AMX, torch's 16-bit matmul reads this much of K at a time, even past a row's end.
# A NaN there, in padding or in the next row, would spread to this row's results.
_AMX_K = 32


def multiply(call: Any, a: Tensor, b: Tensor, bias: Bias, out: Tensor, **scales: Tensor) -> None:
    """`out = alpha * a @ b + bias`, accumulated in fp32 or wider and rounded once."""
    if scales and call.block_scales:
        scale_b = scales["scale_b"].float()
        scale_b = scale_b if call.block_scales.cols == 1 else spread(scale_b, -1, b.shape[-1])
        a = a.float() * spread(scales["scale_a"], -1, call.k)
        b = b.float() * spread(scale_b, -2, call.k)
    elif scales:
        product = torch.empty(out.shape, dtype=torch.float32, device=out.device)
        multiply(changed(call, alpha=1.0), a.bfloat16(), b.bfloat16(), None, product)  # exact
        product.mul_(scales["scale_a"]).mul_(scales["scale_b"]).mul_(call.alpha)
        out.copy_(product if bias is None else product.add_(bias))
        return
    if a.dtype.itemsize == 2 and not _multiplies_narrow(a, out, call.batch_invariant):
        a, b = a.float(), b.float()
    if not call.batch_invariant:
        _multiply(a, b, call.alpha, bias, out)
        return
    for batch, (rows, results) in enumerate(zip(with_batch(a), with_batch(out), strict=True)):
        weight = b if b.ndim == 2 else b[batch]
        for block, result in _equal_blocks(rows, results):
            _multiply(block, weight, call.alpha, bias, result)


def spread(scales: Tensor, dim: int, length: int) -> Tensor:
    """One for each element along that dimension, from one for each block."""
    return scales.repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, length)


def normalise(call: ReduceScatterCall, h: Tensor, weight: Tensor, bias: Bias, out: Tensor) -> None:
    """`out = norm(h) * weight + bias`, in fp32 or wider and rounded once."""
    assert call.norm is not None
    norm = torch.rms_norm if call.norm.kind == "rms" else torch.layer_norm
    blocks: Iterable[tuple[Tensor, Tensor]] = [(h, out)]
    if call.batch_invariant:
        pairs = zip(with_batch(h), with_batch(out), strict=True)
        blocks = chain.from_iterable(starmap(_equal_blocks, pairs))
    for rows, result in blocks:
        # A copy, since torch picks its kernel, and so its bits, by a tensor's alignment.
        wide = rows.to(accumulator(call.dtype), memory_format=torch.contiguous_format, copy=True)
        scaled = norm(wide, [call.n], eps=call.norm.eps).mul_(weight)
        result.copy_(scaled if bias is None else scaled.add_(bias))


def _equal_blocks(rows: Tensor, results: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields a block of rows and a place for its result, which it then copies out."""
    block = rows.new_zeros(_INVARIANT_ROWS, rows.shape[-1])
    result = results.new_empty(_INVARIANT_ROWS, results.shape[-1])
    for first in range(0, len(rows), _INVARIANT_ROWS):
        count = min(_INVARIANT_ROWS, len(rows) - first)
        block[:count] = rows[first : first + count]
        yield block, result
        results[first : first + count] = result[:count]


def sum_partials(call: ReduceScatterCall, partials: Sequence[Any], bias: Bias, out: Tensor) -> None:
    """Add the partials of this rank's shard, in their order. They may have a batch of one."""
    if out.numel() == 0:
        return
    bias, wide = call.own_bias(bias), accumulator(call.dtype)
    if partials[0].ndim > out.ndim:
        out = out[None]
    m = out.shape[-2]
    step = m if out.is_cuda else max(1, _CPU_BLOCK * torch.get_num_threads() * m // out.numel())
    tensors = (out, *partials)
    blocks = [tensors] if step >= m else zip(*(x.split(step, -2) for x in tensors), strict=True)
    for target, head, *rest in blocks:
        total = target if out.dtype == wide else torch.empty_like(target, dtype=wide)
        if rest and head.dtype == wide:
            torch.add(head, rest.pop(0), out=total)
        else:
            total.copy_(head)
        for partial in rest:
            total += partial
        if call.average:
            # On a GPU, torch would divide by a Python number through its rounded reciprocal.
            parts = torch.view_as_real(total) if total.is_complex() else total
            parts /= parts.new_full((), call.group.size)
        if bias is not None:
            total += bias
        if total is not target:
            target.copy_(total)


def _multiplies_narrow(a: Tensor, out: Tensor, batch_invariant: bool) -> bool:
    """Whether torch can take these 16-bit operands as they are and still round only once."""
    if a.is_cuda:
        return a.dtype == torch.float16 or torch.cuda.get_device_capability(a.device)[0] >= 8
    whole_tiles = a.shape[-1] % _AMX_K == 0
    return out.dtype == a.dtype and not batch_invariant and whole_tiles and _cpu_has(a.dtype)


@cache
def _cpu_has(dtype: torch.dtype) -> bool:
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    query = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
    return query is not None and bool(query())


def _multiply(a: Tensor, b: Tensor, alpha: complex, bias: Tensor | None, out: Tensor) -> None:
    # Every torch call has `out=`, which keeps autocast away.
    if a.ndim == 3 and b.ndim == 2:
        if out.is_contiguous():
            a, out = a.flatten(0, 1), out.flatten(0, 1)
        else:
            b = b.expand(len(a), *b.shape)
    # cuBLAS may add the parts of a split K in the result's dtype, so it gets an fp32 result.
    widen = a.is_cuda and a.dtype.itemsize == 2
    dtype = torch.float32 if widen else a.dtype
    result = out if out.dtype == dtype else torch.empty(out.shape, dtype=dtype, device=out.device)
    product, fused = (torch.mm, torch.addmm) if a.ndim == 2 else (torch.bmm, torch.baddbmm)
    if a.shape[-1] == 0:
        result.zero_()
    elif widen:
        dense = result.contiguous()
        product(a, b, torch.float32, out=dense)
        result = dense
    elif dtype.itemsize == 2 and (alpha != 1 or bias is not None):
        addend = result if bias is None else bias
        fused(addend, a, b, beta=int(bias is not None), alpha=alpha, out=result)
        return
    else:
        product(a, b, out=result)
    if alpha != 1:
        result *= alpha
    if bias is not None:
        result += bias
    if result is not out:
        out.copy_(result)
