"""The architectures that have a mainloop."""

from distmm.kernels.fused.family import Family
from distmm.kernels.sm90.family import HOPPER
from distmm.kernels.sm100.family import BLACKWELL

FAMILIES: dict[str, Family] = {family.arch: family for family in (HOPPER, BLACKWELL)}
