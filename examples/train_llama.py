"""A small Llama, trained with sequence parallelism beside the same model on one process.

    launch/torchrun.sh 2 examples/train_llama.py

The plan is the usual one, with three of its styles from distmm. A fourth runs each MLP in two
launches.
"""

import argparse
import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.nn import functional

from distmm.nn import ColwiseParallel, GatedMLPParallel, PrepareModuleInput, RowwiseParallel

VOCABULARY, WIDTH, HEAD = 256, 128, 16
BATCH, LENGTH = 4, 64


def rotate(x: Tensor) -> Tensor:
    """The rotary embedding of `[batch, heads, length, HEAD]`."""
    rates = 10000 ** -torch.arange(0, 1, 2 / HEAD, device=x.device)
    angles = torch.arange(x.shape[2], device=x.device)[:, None] * rates
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    def __init__(self, bias: bool) -> None:
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(WIDTH, WIDTH, bias) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = (
            layer(x).view(batch, length, -1, HEAD).transpose(1, 2)
            for layer in (self.wq, self.wk, self.wv)
        )
        heads = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        result: Tensor = self.wo(heads.transpose(1, 2).flatten(2))
        return result


class FeedForward(nn.Module):
    def __init__(self, bias: bool) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 3 * WIDTH, bias) for _ in range(2))
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down(functional.silu(self.gate(x)) * self.up(x))
        return result


class Block(nn.Module):
    def __init__(self, bias: bool = False) -> None:
        super().__init__()
        self.attention_norm, self.ffn_norm = (nn.RMSNorm(WIDTH, 1e-5) for _ in range(2))
        self.attention, self.ffn = Attention(bias), FeedForward(bias)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        result: Tensor = x + self.ffn(self.ffn_norm(x))
        return result


class Llama(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.norm = nn.RMSNorm(WIDTH, 1e-5)
        self.output = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.output(self.norm(self.blocks(self.embedding(tokens))))
        return logits


def parallelize(model: Llama, mesh: DeviceMesh) -> None:
    """Between the layers, each rank holds a share of the sequence, as a DTensor."""
    gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    scatter = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    plan = {
        "embedding": RowwiseParallel(
            input_layouts=Replicate(), output_layouts=Shard(1), use_local_output=False
        ),
        "blocks.*.*_norm": SequenceParallel(),
        "blocks.*.attention": gather,
        "blocks.*.attention.w[qkv]": ColwiseParallel(),
        "blocks.*.attention.wo": scatter,
        "blocks.*.ffn": GatedMLPParallel(output_layouts=Shard(1), use_local_output=False),
        "norm": SequenceParallel(),
        "output": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)


def train(model: nn.Module, batches: Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    losses = []
    for tokens in batches:
        logits = model(tokens[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def compare(mesh: DeviceMesh, steps: int) -> bool:
    """Trains both models to predict the bytes of this file."""
    torch.manual_seed(0)
    text = torch.tensor(list(Path(__file__).read_bytes()))
    starts = torch.randint(len(text) - LENGTH, (steps, BATCH, 1))
    batches = text[starts + torch.arange(LENGTH + 1)].to(mesh.device_type)
    model = Llama(depth=2).to(mesh.device_type)
    whole = copy.deepcopy(model)

    parallelize(model, mesh)
    losses, expected = train(model, batches), train(whole, batches)

    gap = max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))
    follows = gap < 1e-3
    if mesh.get_rank() == 0:
        print(f"step  {mesh.size()} ranks  1 process")
        for step in sorted({0, *range(9, steps, 10), steps - 1}):
            print(f"{step + 1:4}  {losses[step]:7.4f}  {expected[step]:9.4f}")
        print(f"the loss {'follows' if follows else 'DEPARTS'}: the widest gap is {gap:.1e}")
    return follows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU, if any")
    options = parser.parse_args()
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    ranks = int(os.environ.get("WORLD_SIZE", 0))
    if not ranks or WIDTH // HEAD % ranks:
        parser.error(f"start it with torchrun, on ranks that can share {WIDTH // HEAD} heads")
    if options.steps < 1:
        parser.error(f"--steps must be positive, but is {options.steps}")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    follows = compare(init_device_mesh(device, (ranks,)), options.steps)
    dist.destroy_process_group()
    return 0 if follows else 1


if __name__ == "__main__":
    sys.exit(main())
