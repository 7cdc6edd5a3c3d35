"""The operators' backward passes. docs/training.md states the rules that they follow."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from distmm.comm import names
from distmm.core import arrays, shapes
from distmm.kernels.call import FP8, accumulator, dtype_name

Tensor = torch.Tensor
Named = dict[str, Any]


class Gradient:
    """One call's backward pass. Autograd keeps the tensors that `saved` lists.

    It is made on every forward call, so it only takes notes there.
    """

    # Whether an output that got no gradient gets zeros, rather than None.
    zeros: ClassVar[bool] = True
    # Only between a pipeline's pass for the inputs and its pass for the weights: what arrived,
    # and that gathered.
    arrived: tuple[Any, ...] = ()
    whole: Tensor | None = None

    def __init__(self, given: Named, output: Any) -> None:
        self.alpha = given["alpha"].conjugate()
        self.dtype, self.a_shape = given["a"].dtype, given["a"].shape

    def saved(self, given: Named, output: Any) -> list[Tensor | None]:
        raise NotImplementedError

    def __call__(self, needs: Named, saved: Sequence[Any], *arriving: Any) -> Named:
        """The gradients of the arguments that `needs` marks, by name."""
        raise NotImplementedError


def set_up(ctx: Any, kind: type[Gradient], given: Named, output: Any) -> None:
    """For the forward pass of an autograd function. `given` holds every argument by name."""
    if given["a"].dtype == FP8:
        name = next(
            name
            for name, value in given.items()
            if any(getattr(leaf, "requires_grad", False) for leaf in arrays.leaves(value))
        )
        raise ValueError(
            f"{name} requires gradients, but a product of {dtype_name(FP8)} operands has none; "
            "detach it, or call under torch.no_grad()"
        )
    ctx.gradient = gradient = kind(given, output)
    ctx.save_for_backward(*gradient.saved(given, output))
    ctx.set_materialize_grads(kind.zeros)


def backward(ctx: Any, requires: Named, *arriving: Any) -> Named:
    """The gradients by name. `requires` is `ctx.needs_input_grad` by name, in the same order."""
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    wanted = {
        name: arrays.map_leaves(lambda flag: flag and _is_wanted(next(nodes)), flags)
        for name, flags in requires.items()
    }
    gradient = ctx.gradient
    if wanted != requires and _weights_follow(ctx):
        gradient.arrived, gradient.whole = arriving, None
    else:  # torch 2.11's pipelining brings back the sum of what arrived at several results
        arriving, gradient.arrived = gradient.arrived or arriving, ()
    found: Named = gradient(defaultdict(bool, wanted), ctx.saved_tensors, *arriving)
    return found


def _is_wanted(node: Any) -> bool:
    """`needs_input_grad` ignores the `inputs` of the running pass, but the engine doesn't."""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined,no-any-return]
    except RuntimeError:  # a leaf that `autograd.grad` returns
        return True


def _weights_follow(ctx: Any) -> bool:
    """Whether torch's pipelining notes what arrives, to bring it again for the weights.

    Any other second pass may bring other values, on some ranks or all, and so must gather anew.
    """
    with ctx.register_prehook(lambda _: None) as handle:
        hooks = handle.hooks_dict_ref().values()
        return any("stage_backward_input" in getattr(hook, "__qualname__", "") for hook in hooks)


def register(operator: Any, parameters: tuple[str, ...], kind: type[Gradient]) -> None:
    def of_forward(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        set_up(ctx, kind, dict(zip(parameters, inputs, strict=True)), output)

    def of_backward(ctx: Any, *arriving: Any) -> tuple[Any, ...]:
        requires = dict(zip(parameters, ctx.needs_input_grad, strict=False))
        return tuple(map(backward(ctx, requires, *arriving).get, requires))

    operator.register_autograd(of_backward, setup_context=of_forward)


class OfMatmul(Gradient):
    """Of `alpha * a @ b + bias` on one rank."""

    def __init__(self, given: Named, output: Any) -> None:
        super().__init__(given, output)
        self.b_shape, self.transposed = given["b"].shape, _transposed(given["b"])
        self.bias_dtype = _dtype_of(given["bias"])
        self.batch_invariant = given.get("batch_invariant", False)

    def saved(self, given: Named, output: Any) -> list[Tensor | None]:
        a, b = given["a"], given["b"]
        return [a if b.requires_grad else None, b if a.requires_grad else None]

    def __call__(self, needs: Named, saved: Sequence[Any], *arriving: Any) -> Named:
        (a, b), (whole,) = saved, arriving
        found = self.of_weights(needs, a, whole)
        if needs["a"]:
            found["a"] = torch.ops.distmm.matmul(
                whole.to(self.dtype), b.mH, self.alpha, batch_invariant=self.batch_invariant
            ).sum_to_size(self.a_shape)
        return found

    def of_weights(self, needs: Named, a: Tensor, whole: Tensor) -> Named:
        found = {}
        if needs["b"]:
            found["b"] = _of_b(a, whole, self.b_shape, self.transposed, self.alpha)
        if needs["bias"]:
            found["bias"] = _over_rows(whole, self.bias_dtype)
        return found


class OfReduction(OfMatmul):
    """An all-reduce's gradient arrives whole. A reduce-scatter's is gathered by the dual."""

    zeros = False

    def __init__(self, given: Named, output: Any) -> None:
        super().__init__(given, output)
        self.group_name = given["group_name"]
        if given["op"] == "avg":
            self.alpha /= names.place(self.group_name)[1]
        self.split = (given["scatter_dim"], given["counts"]) if "scatter_dim" in given else None
        self.norm = _OfNorm(given) if "norm" in given else None
        result = output[1] if self.norm else output
        self.shape, self.device = result.shape, result.device

    def saved(self, given: Named, output: Any) -> list[Tensor | None]:
        of_norm = [output[1], given["weight"]] if self.norm else []
        return [*super().saved(given, output), *of_norm]

    def __call__(self, needs: Named, saved: Sequence[Any], *arriving: Any) -> Named:
        if torch.is_grad_enabled() and (self.norm or not self.split or needs["bias"]):
            # A gradient that is the same on every rank would need a sum that autograd can't see.
            raise NotImplementedError(
                "create_graph is set, but an all-reduce, a norm and a reduction's bias have no "
                "second derivatives"
            )
        a, b, *of_norm = saved
        found: Named = {}
        shard = arriving[-1]
        if self.norm:
            shard = self.norm(needs, found, *of_norm, *arriving)
        if shard is None:  # the other ranks may have one
            shard = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        whole, self.whole = self.whole, None
        if self.split is None or whole is not None:
            return found | super().__call__(needs, (a, b), shard if whole is None else whole)
        if not (needs["a"] or needs["b"] or needs["bias"]):
            return found
        product = shapes.product_shape(tuple(self.a_shape), tuple(self.b_shape))
        dim, counts = shapes.check_split(product, *self.split, names.place(self.group_name)[1])
        keeps_whole = needs["b"] or needs["bias"] or bool(self.arrived)
        shard = shard.to(self.dtype)
        dual = b.mH if needs["a"] else shard.new_empty(self.b_shape[-1], 0)
        results = torch.ops.distmm.all_gather_matmul(
            shard, [dual], self.group_name, dim, counts, keeps_whole, self.alpha
        )
        self.whole = results[-1] if self.arrived else None
        if needs["a"]:
            found["a"] = results[0].sum_to_size(self.a_shape)
        return found | self.of_weights(needs, a, results[-1])


class _OfNorm:
    def __init__(self, given: Named) -> None:
        self.centred, self.eps = given["norm"] == "layer", given["eps"]
        self.wide = accumulator(given["a"].dtype)
        self.bias_dtype = _dtype_of(given["norm_bias"])
        self.residual_dtype = _dtype_of(given["residual"])

    def __call__(
        self, needs: Named, found: Named, h: Tensor, weight: Tensor, of_y: Any, of_h: Any
    ) -> Tensor | None:
        """Returns all that arrives at `h`, and puts the norm's own gradients in `found`."""
        total: Tensor | None = of_h
        if of_y is not None:
            x, of_y = h.to(self.wide), of_y.to(self.wide)
            x = x - x.mean(-1, keepdim=True) if self.centred else x
            scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)
            unit, of_unit = x * scale, of_y * weight
            if needs["weight"]:
                found["weight"] = _over_rows(of_y * unit, weight.dtype)
            if needs["norm_bias"]:
                found["norm_bias"] = _over_rows(of_y, self.bias_dtype)
            of_x = of_unit - unit * (of_unit * unit).mean(-1, keepdim=True)
            of_x = of_x - of_unit.mean(-1, keepdim=True) if self.centred else of_x
            total = (of_x * scale if of_h is None else torch.addcmul(of_h, of_x, scale)).to(h.dtype)
        if needs["residual"] and total is not None:
            found["residual"] = total.to(self.residual_dtype)
        return total


class OfGather(Gradient):
    """All that reaches the gathered `a` is joined along K, for one reduce-scatter."""

    zeros = False

    def __init__(self, given: Named, output: Any) -> None:
        super().__init__(given, output)
        self.group_name, self.returns_gathered = given["group_name"], given["return_gathered"]
        self.split = given["gather_dim"], given["counts"]
        self.bias_dtypes = [bias.dtype for bias in given["bias"] or ()]

    def saved(self, given: Named, output: Any) -> list[Tensor | None]:
        a = output[-1] if self.returns_gathered else given["a"]
        return [a if any(b.requires_grad for b in given["b"]) else None, *given["b"]]

    def __call__(self, needs: Named, saved: Sequence[Any], *arriving: Any) -> Named:
        (a, *weights), (results,) = saved, arriving
        own = tuple(self.a_shape)
        self.dim, self.counts = shapes.check_gather(own, *self.split, *names.place(self.group_name))
        self.shape = (*own[: self.dim], sum(self.counts), *own[self.dim + 1 :])
        if any(needs["b"]) and not self.returns_gathered:
            nothing = a.new_empty(self.shape[-1], 0)
            _, a = torch.ops.distmm.all_gather_matmul(
                a, [nothing], self.group_name, self.dim, self.counts, True
            )
        found: Named = {"b": [None] * len(weights), "bias": [None] * len(self.bias_dtypes) or None}
        terms = []
        for i, (b, result) in enumerate(zip(weights, results, strict=False)):
            if result is None:
                continue
            terms.append((result.to(self.dtype), b.mH))
            if needs["b"][i]:
                found["b"][i] = _of_b(a, terms[-1][0], tuple(b.shape), _transposed(b), self.alpha)
            if self.bias_dtypes and needs["bias"][i]:
                found["bias"][i] = _over_rows(result, self.bias_dtypes[i])
        if needs["a"]:
            of_gathered = results[-1] if self.returns_gathered else None
            found["a"] = self._of_a(terms, of_gathered, weights[0])
        return found

    def _of_a(
        self, terms: list[tuple[Tensor, Tensor]], of_gathered: Tensor | None, like: Tensor
    ) -> Tensor:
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
        of_a: Tensor = torch.ops.distmm.matmul_reduce_scatter(
            g, b, self.group_name, self.dim, self.counts, "sum", alpha
        )
        return of_a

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


def _of_b(a: Tensor, whole: Tensor, shape: shapes.Shape, transposed: bool, alpha: Any) -> Tensor:
    """By torch, which can split a sum as long as this one. It is laid out as `b` is."""
    whole = whole.to(a.dtype)
    if math.prod(shape[:-2]) == 1:
        a, whole = a.flatten(0, -2), whole.flatten(0, -2)
    product = (whole.mT @ a.conj()).mT if transposed else a.mH @ whole
    product = product.reshape(shape) if product.ndim == 2 else product.sum_to_size(shape)
    return product if alpha == 1 else product * alpha


def _over_rows(tensor: Tensor, dtype: Any) -> Tensor:
    total = tensor.flatten(0, -2).sum(0, dtype=torch.promote_types(tensor.dtype, dtype))
    return (total if dtype.is_complex else torch.real(total)).to(dtype)


def _transposed(b: Tensor) -> bool:
    return bool(b.stride(-2) == 1)


def _dtype_of(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.dtype
