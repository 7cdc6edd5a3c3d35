"""One rank's share of a decoder layer, on any device. Its matmuls are left to `Steps`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

EPS = 1e-6
_ROPE_BASE = 1e6
_RESIDUAL = 1 / 32  # about the size of attention's output, which a larger one would hide


class Share(NamedTuple):
    """What one rank has of a model's layer."""

    name: str
    hidden: int
    heads: int
    kv_heads: int
    inner: int
    experts: int = 0
    top_k: int = 0
    norms_heads: bool = False  # whether each query and key has an RMSNorm
    head: int = 128


class Weights(NamedTuple):
    """As a checkpoint stores them, with the layer's own cache of keys and values."""

    qkv: Tensor
    head_norms: Tensor | None
    out: Tensor
    norm: Tensor
    router: Tensor | None
    up: Tensor  # with the gate first
    down: Tensor
    next_norm: Tensor
    keys: Tensor
    values: Tensor


class Batch(NamedTuple):
    """A layer's input. The first three have a row for each token that this rank holds."""

    x: Tensor  # normalised by the layer before
    residual: Tensor
    picks: Tensor | None  # they stand in for the router's, so that all contenders have the same
    positions: Tensor  # of each sequence's new tokens
    turns: Tensor  # RoPE's cosines and sines

    def shard(self, rank: int, ranks: int) -> "Batch":
        x, residual = (each.chunk(ranks)[rank] for each in (self.x, self.residual))
        picks = None if self.picks is None else self.picks.chunk(ranks)[rank]
        return self._replace(x=x, residual=residual, picks=picks)


class Steps(Protocol):
    """The parts of a layer in which ranks would communicate."""

    def column_parallel(self, x: Tensor, weight: Tensor, gated: bool) -> Tensor: ...

    def row_parallel(
        self, x: Tensor, weight: Tensor, residual: Tensor, norm: Tensor
    ) -> tuple[Tensor, Tensor]: ...

    def experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor
    ) -> Tensor: ...


def attend(qkv: Tensor, batch: Batch, layer: Weights) -> Tensor:
    """Puts the new keys and values into the cache, and attends to all of it."""
    (sequences, kv_heads, _, head), new = layer.keys.shape, batch.positions.shape[0]
    heads = qkv.view(sequences, new, -1, head)
    q, k, v = heads.split([heads.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2)
    if layer.head_norms is not None:
        q = functional.rms_norm(q, [head], layer.head_norms[0], EPS)
        k = functional.rms_norm(k, [head], layer.head_norms[1], EPS)
    turns = batch.turns[:, batch.positions, None]
    layer.keys[:, :, batch.positions] = _rotated(k, turns).transpose(1, 2)
    layer.values[:, :, batch.positions] = v.transpose(1, 2)
    q = _rotated(q, turns).transpose(1, 2)
    # For one query, FlashAttention shares out a long cache between the SMs.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if new == 1 else nullcontext():
        y = functional.scaled_dot_product_attention(
            q, layer.keys, layer.values, is_causal=new > 1, enable_gqa=True
        )
    return y.transpose(1, 2).reshape(sequences * new, -1)


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return (x * turns[0] + torch.cat([-second, first], -1) * turns[1]).to(x.dtype)


def route(x: Tensor, router: Tensor, top_k: int) -> Tensor:
    """The weights of each token's likeliest experts."""
    weights = (x @ router.T).float().softmax(1).topk(top_k).values
    return weights / weights.sum(1, keepdim=True)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return functional.rms_norm(h, weight.shape, weight, EPS), h


class Parts(NamedTuple):
    """What torch computes, whoever does the steps."""

    attend: Callable[[Tensor, Batch, Weights], Tensor] = attend
    route: Callable[[Tensor, Tensor, int], Tensor] = route
    add_norm: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = add_norm


def forward(steps: Steps, parts: Parts, batch: Batch, layer: Weights) -> tuple[Tensor, Tensor]:
    """The next layer's input and residual."""
    x = parts.attend(steps.column_parallel(batch.x, layer.qkv, False), batch, layer)
    x, h = steps.row_parallel(x, layer.out, batch.residual, layer.norm)
    if layer.router is None or batch.picks is None:
        x = steps.column_parallel(x, layer.up, True)
        return steps.row_parallel(x, layer.down, h, layer.next_norm)
    weights = parts.route(x, layer.router, batch.picks.shape[1])
    x = steps.experts(x, batch.picks, weights, layer.up, layer.down)
    return parts.add_norm(x, h, layer.next_norm)


class Sizes(NamedTuple):
    """Of a call on that many ranks. In a prefill, all of a sequence's tokens are new."""

    share: Share
    ranks: int
    sequences: int
    new: int
    length: int

    def random_weights(self, device: torch.device, dtype: torch.dtype) -> Weights:
        share, hidden = self.share, self.share.hidden
        each = (share.experts,) if share.experts else ()

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, device=device, dtype=dtype)

        def linear(*shape: int) -> Tensor:
            return normal(*shape).mul_(shape[-1] ** -0.5)

        def norm(*shape: int) -> Tensor:
            return 1 + normal(*shape) / 4

        return Weights(
            qkv=linear((share.heads + 2 * share.kv_heads) * share.head, hidden),
            head_norms=norm(2, share.head) if share.norms_heads else None,
            out=linear(hidden, share.heads * share.head),
            norm=norm(hidden),
            router=linear(share.experts * self.ranks, hidden) if share.experts else None,
            up=linear(*each, 2 * share.inner, hidden),
            down=linear(*each, hidden, share.inner),
            next_norm=norm(hidden),
            keys=normal(self.sequences, share.kv_heads, self.length, share.head),
            values=normal(self.sequences, share.kv_heads, self.length, share.head),
        )

    def random_batch(self, device: torch.device, dtype: torch.dtype) -> Batch:
        """A token's picks go to each rank in turn, so every rank has the mean number of them."""
        share, tokens, picks = self.share, self.sequences * self.new, None
        x, residual = (torch.randn(tokens, share.hidden, device=device, dtype=dtype) for _ in "xh")
        if share.experts:
            picks = torch.randint(share.experts, (tokens, share.top_k), device=device)
            picks += torch.arange(share.top_k, device=device) % self.ranks * share.experts
        rates = _ROPE_BASE ** -(torch.arange(0, share.head, 2, device=device) / share.head)
        angles = torch.arange(self.length, device=device)[:, None] * rates.repeat(2)
        positions = torch.arange(self.length - self.new, self.length, device=device)
        turns = torch.stack([angles.cos(), angles.sin()])
        return Batch(x, residual * _RESIDUAL, picks, positions, turns)
