"""The architectures that have a mainloop."""

from distmm.kernels.arch.sm90 import HOPPER
from distmm.kernels.arch.sm100 import BLACKWELL

ARCHITECTURES = {architecture.arch: architecture for architecture in (HOPPER, BLACKWELL)}
