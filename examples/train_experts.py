"""A small model of experts, trained and then decoded on several ranks, beside one process.

    launch/torchrun.sh 2 examples/train_experts.py

It learns to predict this file's next byte from the few before. In training each rank has its own
tokens, which `moe` sends to their experts. In decoding all ranks have the same token, and
`moe_all_reduce` sums their experts' outputs.
"""

import argparse
import copy
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import distmm

CONTEXT, WIDTH, INNER, EXPERTS, TOP_K = 4, 128, 64, 8, 2
BATCH, DECODED = 256, 24
TOLERANCE = 0.03  # both sides round to bfloat16 several times

Layer = Callable[..., Tensor]  # takes the first five arguments of `moe`


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH // CONTEXT)
        self.router, self.head = nn.Linear(WIDTH, EXPERTS), nn.Linear(WIDTH, 256)
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, 2 * INNER, WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, INNER) / INNER**0.5)

    def forward(self, contexts: Tensor, layer: Layer) -> Tensor:
        x = self.embedding(contexts).flatten(1)
        weights, ids = self.router(x).softmax(1).topk(TOP_K)
        with torch.autocast(x.device.type, torch.bfloat16):
            y = layer(x, ids, weights, self.gate_up.mT, self.down.mT)
        logits: Tensor = self.head(x + y)
        return logits


def by_torch(x: Tensor, ids: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
    """The same layer with no distmm: every expert takes every token, and most count for nothing."""
    gate, up = (x @ w_in).chunk(2, -1)
    shares = weights.new_zeros(len(x), EXPERTS).scatter(1, ids, weights)
    return ((functional.silu(gate) * up) @ w_out * shares.T[..., None]).sum(0)


def backward(model: Model, layer: Layer, batch: Tensor) -> Tensor:
    """Returns that part of a whole batch's loss."""
    model.zero_grad()
    logits = model(batch[:, :CONTEXT], layer)
    loss = functional.cross_entropy(logits, batch[:, CONTEXT], reduction="sum") / BATCH
    torch.autograd.backward(loss)
    return loss.detach()


@torch.no_grad()
def gather_weights(own: Model, whole: Model) -> None:
    for mine, everyones in zip(own.parameters(), whole.parameters(), strict=True):
        if mine.ndim == 3:
            dist.all_gather(list(everyones.chunk(dist.get_world_size())), mine)
        else:
            everyones.copy_(mine)


def difference(found: Any, expected: Any) -> float:
    return float((found - expected).norm() / expected.norm())


@torch.no_grad()
def decode(model: Model, layer: Layer, text: Tensor) -> tuple[Tensor, Tensor]:
    """The text with its likeliest continuation, and the logits of each step."""
    logits = []
    for _ in range(DECODED):
        logits.append(model(text[None, -CONTEXT:], layer))
        text = torch.cat([text, logits[-1].argmax(1)])
    return text, torch.cat(logits)


def compare(group: distmm.Group, steps: int) -> bool:
    torch.manual_seed(0)
    text = torch.tensor(list(Path(__file__).read_bytes()), device=group.device)
    samples = text.unfold(0, CONTEXT + 1, 1)
    whole, first = Model().to(group.device), group.rank * EXPERTS // group.size
    own, held = copy.deepcopy(whole), slice(first, first + EXPERTS // group.size)
    for weight in (own.gate_up, own.down):
        weight.data = weight.data[held].clone()

    optimizer, losses, errors = torch.optim.Adam(own.parameters(), 5e-3), [], []
    for _ in range(steps):
        batch = samples[torch.randint(len(samples), (BATCH,))]
        loss = backward(own, partial(distmm.moe, group=group), batch.chunk(group.size)[group.rank])
        for total in (loss, *(x.grad for x in own.parameters() if x.ndim < 3)):
            dist.all_reduce(total)  # the experts' gradients are complete already
        backward(whole, by_torch, batch)
        for mine, everyones in zip(own.parameters(), whole.parameters(), strict=True):
            expected: Any = everyones.grad
            errors.append(difference(mine.grad, expected[held] if mine.ndim == 3 else expected))
        losses.append(float(loss))
        optimizer.step()
        gather_weights(own, whole)

    layer = partial(distmm.moe_all_reduce, group=group, first_expert=first)
    decoded, logits = decode(own, layer, text[:CONTEXT])
    error = difference(logits, whole(decoded[:-1].unfold(0, CONTEXT, 1), by_torch).detach())

    right = all(x < TOLERANCE for x in (*errors, error))
    if group.rank == 0:
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
        print(f"Every gradient was within {max(errors):.2%} of one process's.")
        print(f"It decoded {bytes(decoded.tolist())!r}, with logits within {error:.2%}.")
        print("PASS" if right else "FAIL")
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU, if any")
    options = parser.parse_args()
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    ranks = int(os.environ.get("WORLD_SIZE", 0))
    if not ranks or EXPERTS % ranks:
        parser.error(f"start it with torchrun, on ranks that can share {EXPERTS} experts")
    if options.steps < 1:
        parser.error(f"--steps must be positive, but is {options.steps}")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    with distmm.init(device=device) as group:
        right = compare(group, options.steps)
    dist.destroy_process_group()
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
