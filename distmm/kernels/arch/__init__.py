"""The architectures that have a mainloop."""

from distmm.kernels.arch.sm90 import HOPPER
from distmm.kernels.arch.sm100 import BLACKWELL
from distmm.kernels.architecture import Architecture

ARCHITECTURES: dict[str, Architecture] = {
    architecture.arch: architecture for architecture in (HOPPER, BLACKWELL)
}
