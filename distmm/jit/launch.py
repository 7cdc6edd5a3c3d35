"""Loaded kernels, and launches whose parameters are kept between calls."""

import ctypes
from array import array
from functools import cache

from cuda.bindings import driver as cu

from distmm.jit.build import Build, Struct
from distmm.jit.cache import compiled
from distmm.jit.driver import Gpu, check
from distmm.jit.streams import refuse_in_capture

_SHARED_LIMIT = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_MOST_BLOCKS = 2**31 - 1


class Function:
    """A kernel on one GPU, wholly loaded: a lazy load behind a waiting kernel could deadlock."""

    def __init__(self, gpu: Gpu, build: Build) -> None:
        code = compiled(build, gpu.arch)
        self.threads = code.threads
        self.shared_bytes = code.shared_bytes
        with gpu.current():
            module = check(cu.cuModuleLoadData(code.cubin))
            self.handle = check(cu.cuModuleGetFunction(module, build.name.encode()))
            check(cu.cuFuncLoad(self.handle))
            check(cu.cuFuncSetAttribute(self.handle, _SHARED_LIMIT, self.shared_bytes))


@cache
def load(gpu: Gpu, build: Build) -> Function:
    refuse_in_capture(gpu.index, "a kernel compiled or loaded")
    return Function(gpu, build)


class Launch:
    """A kernel with its parameters, which the caller edits in place between launches."""

    def __init__(self, gpu: Gpu, build: Build, *parameters: Struct, cluster: int = 1) -> None:
        """`cluster` is the blocks in each, for a build that leaves that open."""
        assert tuple(map(type, parameters)) == build.parameters
        self._function = load(gpu, build)
        self._parameters = parameters
        self._pointers = array("Q", map(ctypes.addressof, parameters))
        self._address, _ = self._pointers.buffer_info()
        self._config = _configure(self._function, cluster, build.early)
        self._most = _resident(gpu, self._function, cluster) if cluster > 1 else _MOST_BLOCKS
        self._configured = 0, 0

    def queue(self, blocks: int, stream: int) -> None:
        """The GPU's context must be current."""
        config = self._config
        if self._configured != (blocks, stream):
            config.gridDimX, config.hStream = min(blocks, self._most), stream
            self._configured = blocks, stream
        result = cu.cuLaunchKernelEx(config, self._function.handle, self._address, 0)
        if result[0]:
            check(result)


@cache
def _resident(gpu: Gpu, function: Function, cluster: int) -> int:
    """A cluster lies within one group of SMs, so some SMs may be left over."""
    with gpu.current():
        fit = cu.cuOccupancyMaxActiveClusters(function.handle, _configure(function, cluster, False))
    return int(check(fit)) * cluster


def _configure(function: Function, cluster: int, early: bool) -> cu.CUlaunchConfig:
    config, attributes = cu.CUlaunchConfig(), _attributes(cluster, early)
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.gridDimX, config.blockDimX = cluster, function.threads
    config.sharedMemBytes = function.shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


@cache
def _attributes(cluster: int, early: bool) -> list[cu.CUlaunchAttribute]:
    clustered, overlapping = cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
    clustered.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    sides = clustered.value.clusterDim
    sides.x, sides.y, sides.z = cluster, 1, 1
    overlapping.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlapping.value.programmaticStreamSerializationAllowed = 1
    return [clustered] * (cluster > 1) + [overlapping] * early
