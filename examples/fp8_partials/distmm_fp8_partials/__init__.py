"""A reduce-scatter whose partials cross the link as FP8 with block scales, in half the bytes.

pip install examples/fp8_partials
"""

from pathlib import Path

import torch

import distmm

HEADER = Path(__file__).resolve().with_name("fp8_partials.cuh")
BLOCK = 128

WRITER = distmm.Writer(HEADER, "fp8_partials::Fp8Partials")


def as_sent(partial: torch.Tensor) -> torch.Tensor:
    """What the owners receive of one rank's finite `alpha * a @ b`, in float32."""
    cols = partial.shape[-1]
    blocks = torch.nn.functional.pad(partial.float(), (0, -cols % BLOCK)).unflatten(-1, (-1, BLOCK))
    exponent = blocks.abs().amax(-1, keepdim=True).view(torch.int32) >> 23
    scale = ((exponent - 7).clamp(min=1) << 23).view(torch.float32)
    sent: torch.Tensor = (blocks / scale).to(torch.float8_e4m3fn).float() * scale
    return sent.flatten(-2)[..., :cols]
