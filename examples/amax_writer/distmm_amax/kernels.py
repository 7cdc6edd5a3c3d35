"""The writer's work in torch, for where distmm's own kernel can't run.

distmm imports this module by itself, through the entry point in pyproject.toml.
"""

from typing import Any

import torch

import distmm
from distmm_amax import HEADER, SIDE


# With no field set, it comes after every other kernel.
@distmm.register("matmul")
class AmaxByTorch:
    takes_writer = True
    takes_fp8 = True

    @staticmethod
    def declines(call: distmm.MatmulCall) -> str | None:
        if call.writer is None or call.writer.header != HEADER:
            return "it stands in for AmaxStore only"
        return "it works in float32" if call.dtype.itemsize > 4 else None

    def __init__(self, call: distmm.MatmulCall) -> None:
        self.call = call

    def __call__(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        params: dict[str, Any],
        **scales: Any,
    ) -> None:
        call = self.call
        wide = distmm.matmul(
            a,
            b,
            alpha=call.alpha,
            bias=bias,
            out_dtype=torch.float32,
            batch_invariant=call.batch_invariant,
            **scales,
        )
        out.copy_(wide)
        padded = torch.nn.functional.pad(wide.abs(), (0, -call.n % SIDE, 0, -call.m % SIDE))
        blocks = padded.unflatten(-1, (-1, SIDE)).unflatten(-3, (-1, SIDE))
        params["amax"].copy_(blocks.amax((-3, -1)))
