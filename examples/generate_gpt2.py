"""Greedy generation with GPT-2's published weights, split over the ranks.

    launch/mpirun.sh 4 examples/generate_gpt2.py --check

Each rank has some of the attention heads and of the MLP's features. Each half of a block ends in
one call that multiplies, sums over the ranks, adds the residual and applies the next LayerNorm.
On a GPU the model is in bfloat16, and a decode step is one CUDA graph.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

import distmm

PROMPT = "The fastest way to multiply two large matrices on several computers is"


class Shard:
    """This rank's part of the model, with a cache of keys and values for `length` tokens."""

    def __init__(self, model: Any, group: distmm.Group, dtype: torch.dtype, length: int) -> None:
        config, body = model.config, model.transformer
        self.group, self.eps = group, config.layer_norm_epsilon
        self.head_size = config.n_embd // config.n_head
        heads = group.counts(config.n_head)
        self.heads = heads[group.rank]
        widths = [count * self.head_size for count in heads]

        def whole(tensor: Tensor) -> Tensor:
            return tensor.detach().to(group.device, dtype)

        def own(tensor: Tensor, counts: list[int], dim: int) -> Tensor:
            return whole(tensor.split(counts, dim)[group.rank]).contiguous()

        def own_heads(qkv: Tensor) -> Tensor:
            return own(qkv.unflatten(-1, (3, -1)), widths, -1).flatten(-2)

        def row_parallel(layer: Any, counts: list[int], norm: Any) -> dict[str, Tensor]:
            shared = {"bias": layer.bias, "weight": norm.weight, "norm_bias": norm.bias}
            return {"b": own(layer.weight, counts, 0)} | {k: whole(x) for k, x in shared.items()}

        self.embedding, self.positions = whole(body.wte.weight), whole(body.wpe.weight)
        first, *later = [block.ln_1 for block in body.h] + [body.ln_f]
        self.first_norm = whole(first.weight), whole(first.bias)
        self.blocks: list[tuple[dict[str, Any], ...]] = []
        for block, next_norm in zip(body.h, later, strict=True):
            qkv, up = block.attn.c_attn, block.mlp.c_fc
            features = group.counts(len(up.bias))
            self.blocks.append(
                (
                    {"b": own_heads(qkv.weight), "bias": own_heads(qkv.bias)},
                    row_parallel(block.attn.c_proj, widths, block.ln_2),
                    {"b": own(up.weight, features, 1), "bias": own(up.bias, features, 0)},
                    row_parallel(block.mlp.c_proj, features, next_norm),
                )
            )
        self.places = torch.arange(length, device=group.device)
        self.cache = self.embedding.new_zeros(len(body.h), 2, self.heads, length, self.head_size)

    def prepare(self, tokens: int) -> None:
        """For any step of at most that many tokens. One block stands for all, being alike."""
        group = self.group
        qkv, merge, up, down = self.blocks[0]
        h = self.embedding.new_zeros(tokens, self.embedding.shape[1])
        for layer in (qkv, up):
            group.prepare(distmm.matmul, h, **layer)
        for layer in (merge, down):
            x = h.new_zeros(tokens, len(layer["b"]))
            group.prepare(distmm.matmul_all_reduce_norm, x, **self.summing(layer, h))

    def summing(self, layer: dict[str, Tensor], h: Tensor) -> dict[str, Any]:
        return {"group": self.group, "norm": "layer", "eps": self.eps, "residual": h, **layer}

    def step(self, tokens: Tensor, places: Tensor) -> Tensor:
        """The logits that follow the last of these tokens."""
        h = self.embedding[tokens] + self.positions[places]
        y = F.layer_norm(h, h.shape[-1:], *self.first_norm, self.eps)
        for cache, (qkv, merge, up, down) in zip(self.cache, self.blocks, strict=True):
            x = self.attend(distmm.matmul(y, **qkv), cache, places)
            y, h = distmm.matmul_all_reduce_norm(x, **self.summing(merge, h))
            x = F.gelu(distmm.matmul(y, **up), approximate="tanh")
            y, h = distmm.matmul_all_reduce_norm(x, **self.summing(down, h))
        return F.linear(y[-1:], self.embedding)[0]

    def attend(self, qkv: Tensor, cache: Tensor, places: Tensor) -> Tensor:
        """Over the whole cache, under a mask, so that the shapes are the same at every step."""
        qkv = qkv.view(len(places), 3, self.heads, self.head_size).permute(1, 2, 0, 3)
        cache.index_copy_(2, places, qkv[1:])
        keys, values = cache.float().unbind()
        scores = qkv[0].float() @ keys.mT / self.head_size**0.5
        weights = scores.masked_fill(self.places > places[:, None], -torch.inf).softmax(-1)
        return torch.matmul(weights, values).transpose(0, 1).flatten(1).to(qkv.dtype)


def as_graph(work: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def generate(shard: Shard, prompt: Tensor, count: int) -> Iterator[Tensor]:
    """Yields each new token's logits. They have the same bits on every rank."""
    shard.prepare(len(prompt))
    logits = shard.step(prompt, shard.places[: len(prompt)])
    place = shard.places[len(prompt) - 1 : len(prompt)].clone()

    def decode() -> None:
        logits.copy_(shard.step(logits.argmax()[None], place.add_(1)))

    advance = as_graph(decode) if logits.is_cuda else decode
    yield logits.clone()
    for _ in range(count - 1):
        advance()
        yield logits.clone()


def agrees(model: Any, prompt: Tensor, logits: Tensor) -> bool:
    """Compares with `transformers` on one process, and says how close it is."""
    tokens = torch.cat([prompt, logits.argmax(-1).cpu()])
    if logits.dtype == torch.float32:
        expected = model.generate(
            prompt[None], max_new_tokens=len(logits), do_sample=False, eos_token_id=None
        )[0]
        same = torch.equal(tokens, expected)
        print(f"the {len(logits)} tokens {'match' if same else 'DIFFER from'} one process's")
        return same
    # Rounding may turn a close choice, so both references are fed the tokens chosen here.
    fed, wanted = tokens[None, :-1], slice(len(prompt) - 1, None)
    exact = model(fed).logits[0, wanted]
    unsplit = model.to(logits.device, logits.dtype)(fed.to(logits.device)).logits[0, wanted]
    error, yardstick = (float((x.cpu() - exact).norm() / exact.norm()) for x in (logits, unsplit))
    close = error <= 2 * yardstick
    verdict = "match" if close else "DIFFER"
    print(f"the logits {verdict}: relative error {error:.1e} (one process: {yardstick:.1e})")
    return close


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    parser.add_argument("--device", help="default: this rank's GPU, if any")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: by the device")
    parser.add_argument("--check", action="store_true", help="compare with one process")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model).float().eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prompt = torch.tensor(tokenizer.encode(options.prompt))
    length = len(prompt) + options.tokens
    if not 0 < len(prompt) < length <= model.config.n_positions:
        parser.error(f"--prompt and --tokens must be 1 to {model.config.n_positions} tokens in all")

    with distmm.init(device=options.device) as group:
        name = options.dtype or ("bfloat16" if group.device.type == "cuda" else "float32")
        shard = Shard(model, group, getattr(torch, name), length)
        logits = torch.stack(list(generate(shard, prompt.to(group.device), options.tokens)))
        group.synchronize()
    if group.rank > 0:
        return 0
    print(options.prompt + tokenizer.decode(logits.argmax(-1).tolist()))
    return 1 if options.check and not agrees(model, prompt, logits) else 0


if __name__ == "__main__":
    sys.exit(main())
