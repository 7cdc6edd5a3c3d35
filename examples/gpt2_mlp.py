"""GPT-2's MLP output projection, row-parallel, on its published weights and real activations.

    launch/mpirun.sh 4 examples/gpt2_mlp.py

Each rank holds a slice of the hidden features and the matching rows of the weight, as in a
tensor-parallel layer, and ends up with its own share of the tokens.
"""

import argparse
import sys
from typing import Any

import torch
import transformers

import distmm

TEXT = (
    "A matrix product can be cut along its inner dimension, so that each of several processors "
    "multiplies a slice and holds a partial answer of the full size. The partial answers must then "
    "be added up. If every processor needs only some rows of the sum, it is enough to send each "
    "row to the one processor that wants it, and the sending can begin long before the last row "
    "has been computed. "
)


def single_process(name: str, layer: int) -> tuple[torch.Tensor, Any, torch.Tensor]:
    """Run the model in float32. Returns the projection's input, the projection, and its output."""
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(name).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT * 3, return_tensors="pt")
    projection = model.h[layer].mlp.c_proj
    seen: list[torch.Tensor] = []
    projection.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output]))
    model(**tokens)
    return seen[0], projection, seen[1]


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--layer", type=int, default=0)
    parser.add_argument("--device", help="default: this rank's GPU, if any")
    options = parser.parse_args()
    hidden, projection, expected = single_process(options.model, options.layer)

    with distmm.init(device=options.device) as group:
        x, weight, bias = (
            tensor.to(group.device, torch.bfloat16)
            for tensor in (hidden, projection.weight, projection.bias)
        )
        features = group.counts(len(weight))
        own_x, own_weight = x.split(features, -1)[group.rank], weight.split(features)[group.rank]

        result = distmm.matmul_reduce_scatter(own_x, own_weight, group, bias=bias)

        group.synchronize()
        choice = distmm.explain(distmm.matmul_reduce_scatter, own_x, own_weight, group, bias=bias)

    # The yardstick is what bfloat16 costs one process.
    unsplit = torch.nn.functional.linear(x, weight.T, bias)
    tokens = group.counts(x.shape[1])
    exact, unsplit = (y.cpu().split(tokens, 1)[group.rank] for y in (expected, unsplit))
    error, yardstick = (float((y.cpu() - exact).norm() / exact.norm()) for y in (result, unsplit))
    matches = error <= 2 * yardstick
    sys.stdout.write(
        f"rank {group.rank} {'matches' if matches else 'DIFFERS'}: {tokens[group.rank]} tokens by "
        f"{choice.kernel.__name__}, relative error {error:.1e} (one process: {yardstick:.1e})\n"
    )
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
