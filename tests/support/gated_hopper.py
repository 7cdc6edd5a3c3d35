"""Hopper behind Blackwell's gate, with few enough kernels to check in seconds."""

from pathlib import Path

import torch

from distmm.kernels.arch.gate import GatedArchitecture
from distmm.kernels.arch.sm90 import Hopper
from distmm.kernels.tile import Tile


class Sound(GatedArchitecture, Hopper):
    def tiles(self, dtype, use):
        return (Tile(128, 128, 1), Tile(128, 256, 1))[: 1 + (dtype == torch.bfloat16)]


class Forgetful(Sound):
    header = str(Path(__file__).with_name("broken_hopper.cuh"))
    dtypes = (torch.float16,)

    def mainloop(self, dtype, tile):
        return f"{type(self).__name__}<{super().mainloop(dtype, tile)}>"


class Stalling(Forgetful):
    launch_seconds = 2
