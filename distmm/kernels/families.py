"""The architectures that have a mainloop."""

from distmm.kernels.fused.family import Architecture
from distmm.kernels.sm90.family import HOPPER
from distmm.kernels.sm100.family import BLACKWELL

ARCHITECTURES: dict[str, Architecture] = {
    architecture.arch: architecture for architecture in (HOPPER, BLACKWELL)
}
