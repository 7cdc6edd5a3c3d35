"""Simulated GPUs behind the CUDA driver's functions, so that distmm's host code drives them."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch
from cuda.bindings import driver as cu

from distmm.jit import driver, launch
from distmm.jit.build import Build, Struct
from distmm.jit.tensor_map import TensorMap
from distmm.kernels import queues

from .compiler import Compiler, Kernel, with_source_lines

_OK = (cu.CUresult.CUDA_SUCCESS,)
_ELEMENT_BYTES = {"UINT8": 1, "UINT16": 2, "UINT32": 4}
_SWIZZLE_BYTES = {"NONE": 0, "32B": 32, "64B": 64, "128B": 128}
_MOST_SHARED_BYTES = 227 * 1024
_SEED_OFFSET = int(os.environ.get("DISTMM_MODEL_SEED", 0))
_data_ptr = torch.Tensor.data_ptr


class ModelError(Exception):
    """A kernel deadlocked, raced, or did something else that the ISA leaves undefined."""


def issued_mmas(compiler: Compiler) -> list[tuple[int, ...]]:
    """The descriptors of a, b and the instruction, for each tcgen05.mma of the latest machine."""
    words = ctypes.POINTER(c_uint64)()
    count = compiler.runtime.model_mma_log(ctypes.byref(words))
    return [tuple(words[i : i + 3]) for i in range(0, count, 3)]


def filled_bytes(compiler: Compiler) -> int:
    """How many zeros the latest machine's TMA loads gave for elements outside their tensors."""
    return compiler.runtime.model_filled_bytes()


class Held(NamedTuple):
    """Another kernel holds some of a GPU's SMs whenever a launch starts."""

    sms: int
    ns: int = 0  # for how long; by default, until that launch has ended


@dataclass(eq=False)
class Gpu:
    """Stands in for `distmm.jit.driver.Gpu`. It has one stream."""

    machine: "Machine"
    index: int
    sm_count: int
    delay_ns: int = 0  # before its next launch starts
    held: Held | None = None

    @contextmanager
    def current(self) -> Iterator[None]:
        before, self.machine.current = self.machine.current, self
        try:
            yield
        finally:
            self.machine.current = before

    def sms_of(self, stream: int) -> int:
        return self.sm_count


class Machine(AbstractContextManager["Machine"]):
    """One seeded run, on GPUs with these numbers of SMs.

    A CPU tensor serves as GPU memory once its address is taken. Launches run when the host waits,
    or at once if `eager`, for host code that goes on to use the result through torch.
    """

    # As a `distmm.comm.memory.Memory`.
    name = "simulated memory"
    granule = 1024

    def __init__(
        self, compiler: Compiler, seed: int, sms: Sequence[int] = (1,), eager: bool = False
    ) -> None:
        self.gpus = [Gpu(self, index, count) for index, count in enumerate(sms)]
        self.current = self.gpus[0]
        self._compiler, self._eager = compiler, eager
        self._seed = seed + _SEED_OFFSET
        self._runtime = runtime = compiler.runtime
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._patches = pytest.MonkeyPatch()
        self._failed = False
        runtime.model_now.restype = c_uint64
        for name in ("synchronize", "run_for", "encode_tiled"):
            getattr(runtime, f"model_{name}").restype = c_char_p
        runtime.model_reset(c_uint64(self._seed))

    def __enter__(self) -> "Machine":
        patch = self._patches.setattr
        patch(launch, "load", lambda gpu, build: self._compiler.kernel(build))
        patch(driver, "gpu", self.gpus.__getitem__)
        patch(queues, "DeviceMemory", lambda gpu: self)
        patch(queues, "STREAMS", 1)
        patch(cu, "cuStreamGetId", lambda stream: (*_OK, stream))
        patch(torch.Tensor, "data_ptr", lambda tensor: self._address_of(tensor))
        patch(torch._C, "_cuda_getCurrentRawStream", lambda index: index + 1, raising=False)
        patch(cu, "cuLaunchKernelEx", self._launch_configured)
        patch(cu, "cuOccupancyMaxActiveClusters", lambda *_: (*_OK, self.current.sm_count))
        patch(cu, "cuTensorMapEncodeTiled", self._encode_tiled)
        patch(cu, "cuDriverGetVersion", lambda: (*_OK, 13020))  # its tensor maps need no repair
        patch(cu, "cuMemHostAlloc", lambda nbytes, flags: (*_OK, self.allocate(nbytes)))
        patch(cu, "cuMemHostGetDevicePointer", lambda address, flags: (*_OK, address))
        patch(cu, "cuMemFreeHost", lambda address: self._unmap(address) or _OK)
        for name in ("cuCtxSynchronize", "cuStreamSynchronize", "cuStreamQuery", "cuEventQuery"):
            patch(cu, name, lambda *_: self.synchronize(self.current.index) or _OK)
        for name in ("cuEventCreate", "cuEventRecord", "cuEventDestroy", "cuStreamIsCapturing"):
            patch(cu, name, lambda *_: (*_OK, 0))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._patches.undo()
        queues.queue_pool.cache_clear()
        if error is not None:
            print(f"the simulator's seed was {self._seed}")

    @property
    def now_ns(self) -> int:
        return int(self._runtime.model_now())

    def synchronize(self, rank: int = -1) -> None:
        """Run until that GPU is idle; by default, until all are."""
        self._run(self._runtime.model_synchronize, rank)

    def run_for(self, ns: int) -> None:
        self._run(self._runtime.model_run_for, c_uint64(ns))

    def set_clock_back(self, ns: int) -> None:
        self._runtime.model_set_clock_back(c_uint64(ns))

    def run(self, build: Build, blocks: int, *parameters: Struct, threads: int = 0) -> None:
        """Launch on the current GPU, and wait."""
        kernel = self._compiler.kernel(build)
        self._queue(kernel, blocks, threads or kernel.threads, map(ctypes.addressof, parameters))
        self.synchronize()

    def allow_races(self, allocation: int) -> None:
        self._runtime.model_allow_races(c_void_p(allocation))

    def allocate(self, nbytes: int) -> int:
        """On a boundary of 256 bytes, like the driver's."""
        room = torch.zeros(nbytes + 256, dtype=torch.uint8).numpy()
        return self._address_of(torch.from_numpy(room[-room.ctypes.data % 256 :][:nbytes]))

    def free(self, allocation: int) -> None:
        self.synchronize()
        self._unmap(allocation)

    def write(self, view: int, offset: int, data: bytes) -> None:
        ctypes.memmove(view + offset, data, len(data))

    def _unmap(self, allocation: int) -> None:
        self._runtime.model_unmap(c_void_p(allocation))

    def _address_of(self, tensor: torch.Tensor) -> int:
        """Holding the storage stands in for torch's stream-ordered reuse of memory."""
        storage = tensor.untyped_storage()
        if storage.nbytes() and storage.data_ptr() not in self._storages:
            self._storages[storage.data_ptr()] = storage
            self._runtime.model_map(c_void_p(storage.data_ptr()), c_size_t(storage.nbytes()))
        return _data_ptr(tensor)

    def _run(self, step: Any, argument: Any) -> None:
        assert not self._failed, "a machine can't go on after a failure"
        if report := step(argument):
            self._failed = True
            raise ModelError(with_source_lines(report.decode()))

    def _queue(
        self,
        kernel: Kernel,
        blocks: int,
        threads: int,
        addresses: Any,
        cluster: int = 0,
        early: int = 0,
    ) -> None:
        gpu, cluster = self.current, cluster or kernel.build.cluster
        held = gpu.held or Held(0)
        assert blocks >= 1 and blocks % cluster == 0 and threads <= 1024
        assert kernel.shared_bytes <= _MOST_SHARED_BYTES
        count = len(kernel.build.parameters)
        self._runtime.model_launch(
            *(gpu.index, kernel.entry, blocks, threads, cluster, kernel.shared_bytes),
            *(c_uint64(gpu.delay_ns), gpu.sm_count - held.sms, c_uint64(held.ns), early),
            *(count, (c_void_p * count)(*addresses)),
            (c_int * count)(*map(ctypes.sizeof, kernel.build.parameters)),
        )
        gpu.delay_ns = 0

    def _launch_configured(self, config: Any, kernel: Kernel, *rest: int) -> tuple[Any, ...]:
        attributes = {}
        for attribute in config.attrs:
            if attribute.id == cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
                sides = attribute.value.clusterDim
                assert kernel.build.cluster == 1 and sides.x <= 8 and (sides.y, sides.z) == (1, 1)
                attributes["cluster"] = sides.x
            else:
                assert attribute.id.name.endswith("PROGRAMMATIC_STREAM_SERIALIZATION")
                attributes["early"] = attribute.value.programmaticStreamSerializationAllowed
        grid = (getattr(config, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ")
        shared_bytes, stream = config.sharedMemBytes, int(config.hStream)
        return self._launch_kernel(kernel, *grid, shared_bytes, stream, *rest, **attributes)

    def _launch_kernel(self, kernel: Kernel, *arguments: int, **attributes: int) -> tuple[Any, ...]:
        blocks, grid_y, grid_z, threads, block_y, block_z, shared_bytes, _, pointers, _ = arguments
        assert (grid_y, grid_z, block_y, block_z, shared_bytes) == (1, 1, 1, 1, kernel.shared_bytes)
        addresses = (c_void_p * len(kernel.build.parameters)).from_address(pointers)
        self._queue(kernel, blocks, threads, addresses, **attributes)
        if self._eager:
            self.synchronize()
        return _OK

    def _encode_tiled(self, element: Any, rank: int, address: int, *rest: Any) -> tuple[Any, ...]:
        sizes, strides, box, steps, interleave, swizzle, _, fill = rest
        assert set(map(int, steps)) == {1} and not interleave and not fill, "not modelled"
        encoded = self.encode(
            address,
            _ELEMENT_BYTES[element.name.rpartition("_")[2]],
            *(list(map(int, values)) for values in (sizes[:rank], strides, box)),
            _SWIZZLE_BYTES[swizzle.name.rpartition("_")[2]],
        )
        return (*_OK, SimpleNamespace(getPtr=lambda: ctypes.addressof(encoded)))

    def encode(
        self,
        address: int,
        itemsize: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        swizzle: int,
    ) -> Any:
        """A tensor map. `swizzle` is a span in bytes, or zero."""
        assert len(sizes) == len(strides) + 1 == len(box)
        encoded = TensorMap()
        arrays = ((c_uint64 * 5)(*values) for values in (sizes, strides, box))
        if broken := self._runtime.model_encode_tiled(
            encoded, itemsize, len(sizes), c_void_p(address), *arrays, swizzle
        ):
            raise ModelError(f"cuTensorMapEncodeTiled: {broken.decode()}")
        return encoded
