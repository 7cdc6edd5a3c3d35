"""What choosing a kernel gives, and what the built-in kernel classes have in common."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch

from distmm.comm.workspace import Need
from distmm.jit.build import Build
from distmm.kernels.call import LATER_FLAGS, GroupCall, WriterCode
from distmm.kernels.slots import SlotLayout, Triple
from distmm.kernels.tile import Tile

# A kernel that is ready to run. It takes tensors as docs/kernels.md describes.
Bound = Callable[..., None]


class KernelSpec(NamedTuple):
    """All that a kernel takes for one call, as plain data. Making one loads nothing."""

    kernel: type[Any]
    call: Any
    build: Build | None = None
    need: Need = Need()  # of the workspace
    tile: Tile | None = None
    sms: int = 0  # that the tile was chosen for
    layout: SlotLayout | None = None  # of a reduction's slots, which settles its protocol
    parts: tuple["KernelSpec", ...] = ()  # the kernels that this one runs
    origins: tuple[Triple, ...] = ()  # where each part lies in the product, if it is a window

    def bind(self) -> Bound:
        """Load the kernel on its device. A constructor of the user's own takes only the call."""
        takes_spec = self.kernel.__init__ is Kernel.__init__
        bound: Bound = self.kernel(self.call, self) if takes_spec else self.kernel(self.call)
        return bound

    def with_parts(self) -> Iterator["KernelSpec"]:
        yield self
        for part in self.parts:
            yield from part.with_parts()


class Kernel:
    """A built-in kernel class: `specify` makes its choices, and `_bind` acts on them."""

    takes_fp8 = takes_block_scales = takes_activation = takes_accumulate = takes_quantize = True
    _later_flags: ClassVar[tuple[str, ...]] = ()  # beyond those that no released class had
    forced_tile: ClassVar[Tile | None] = None
    forced_steps: ClassVar[int | None] = None  # of an all-reduce
    forced_packets: ClassVar[bool | None] = None  # wherever they can serve, or nowhere

    def __init_subclass__(cls) -> None:
        """A user's own `__call__` expects only the kinds of call that its class asks for."""
        if "__call__" in vars(cls) and not cls.__module__.startswith("distmm."):
            for flag in {*LATER_FLAGS, *cls._later_flags} - {*vars(cls)}:
                setattr(cls, flag, False)

    def __init__(self, call: Any, spec: KernelSpec | None = None) -> None:
        self._call = call
        self._bind(spec or self.specify(call))

    def _bind(self, spec: KernelSpec) -> None:
        self._parts = [part.bind() for part in spec.parts]

    @classmethod
    def specify(cls, call: Any) -> KernelSpec:
        return KernelSpec(cls, call)

    @classmethod
    def builds(cls, operation: str, dtype: torch.dtype, ranks: int) -> Iterable[Build]:
        """All that `specify` may name for any shape, with the default result and wire dtypes."""
        return ()

    @classmethod
    def writer_builds(cls, code: WriterCode, dtype: torch.dtype, ranks: int) -> Iterable[Build]:
        """The same for a user's writer, in a class that `takes_writer`."""
        return ()

    @classmethod
    def forcing(
        cls, tile: Tile | None = None, steps: int | None = None, packets: bool | None = None
    ) -> type[Any]:
        """This class with those choices made for it. Tests and the self-check use no other seam."""
        choices = {"forced_tile": tile, "forced_steps": steps, "forced_packets": packets}
        return type(cls.__name__, (cls,), choices)


class Collective(Kernel):
    """A kernel that compares the ranks' calls as part of its own work, so needs no barrier."""

    _later_flags = ("takes_writer",)


class LinkKernel(Collective):
    """A kernel that sends through the group's workspace."""

    @classmethod
    def declines(cls, call: Any) -> str | None:
        unlinked: str | None = call.comm.unlinked
        return unlinked

    @classmethod
    def _takes_packets(cls, call: Any, small: bool) -> bool:
        """Where the kernel can. Under a limit, slots and packets would take each other's room."""
        wanted = small if cls.forced_packets is None else cls.forced_packets
        return wanted and call.comm.link.fabric.limit is None


class Barrier(Collective):
    """Compares the ranks' calls, if there is a group, and then runs its part, if it has one."""

    def _bind(self, spec: KernelSpec) -> None:
        self._comm = comm = self._call.comm if isinstance(self._call, GroupCall) else None
        # The part is a user's kernel, which may wait for ranks that a dry run never reaches.
        dry = comm and comm.link and comm.link.dry
        self._parts = [] if dry else [part.bind() for part in spec.parts]

    def __call__(self, *tensors: Any, **named: Any) -> None:
        if self._comm is not None:
            self._comm.barrier(self._call.signature)
        for part in self._parts:
            part(*tensors, **named)
