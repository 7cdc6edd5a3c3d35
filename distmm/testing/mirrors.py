"""One rank of a group, alone on a whole GPU."""

from ctypes import sizeof
from typing import Any

from distmm.comm import names
from distmm.comm.communicator import Settings
from distmm.comm.control import Control, Header
from distmm.comm.device_link import DeviceLink
from distmm.comm.group import Group
from distmm.comm.link import Fabric, Link
from distmm.comm.memory import DeviceMemory, Memory
from distmm.comm.start import check_settings
from distmm.comm.workspace import Need, Workspace
from distmm.jit import driver
from distmm.testing.one_process import activate_gpu, check_size, communicator_on


class MirrorFabric(Fabric[int]):
    """Every peer's workspace is rank 0's own. kernels/mirrored.py says what lands where in it."""

    name = "GPU memory (a mirror)"
    mirrored = True

    def __init__(
        self, memory: Memory[int], ranks: int, limit: int | None, far: Memory[int] | None = None
    ) -> None:
        """The workspaces lie in `far`, if that is given."""
        self.rank, self.memory, self.limit = 0, memory, limit
        self._far = far or memory
        self.workspace = Workspace()
        self._workspaces: list[Workspace[int]] = []
        # The header that rank 0 posts to peer p lands in the place of p's answer. Its word of a
        # fault or a departure lands among the `homes`, which no later launch reads.
        control = memory.allocate(sizeof(Control))
        self.controls = [control + peer * sizeof(Header) for peer in range(ranks)]

    def grow(self, link: Link[int], signature: str, need: Need, exact: bool) -> None:
        link.drain()
        old = self.workspace
        new = old.successor(need, self._far.granule, self.limit, exact)
        self.workspace = Workspace(new.generation)  # in case there is no memory for the new one
        if old.views and not old.captured:
            self._workspaces.remove(old)
            self._far.free(old.views[0])
        new.views = [self._far.allocate(new.nbytes)] * link.size
        self._workspaces.append(new)
        self.workspace = new

    @property
    def workspace_bytes(self) -> int:
        return sum(workspace.nbytes for workspace in self._workspaces)

    def unmap(self) -> None:
        pass

    def free(self) -> None:
        while self._workspaces:
            self._far.free(self._workspaces.pop().views[0])
        self.memory.free(self.controls[0])


def mirror(
    n: int,
    *,
    device: Any = None,
    timeout: float = 60.0,
    batch_invariant: bool = False,
    strict: bool = False,
    max_workspace_bytes: int | None = None,
) -> Group:
    """Return rank 0 of a group of n, alone on the whole GPU, to time calls over a free link.

    What it sends to its peers comes back as what they send to it. So it runs a real rank's kernels,
    with their loads, stores and waits, but its results mean nothing. The keywords are those of
    `distmm.init`.
    """
    check_size(n)
    settings = check_settings(timeout, batch_invariant, strict, max_workspace_bytes)
    return mirror_on(driver.gpu(activate_gpu(device).index), n, timeout, settings)


def mirror_on(
    gpu: driver.Gpu, n: int, timeout: float, settings: Settings, far: Memory[int] | None = None
) -> Group:
    fabric = MirrorFabric(DeviceMemory(gpu), n, settings.max_workspace_bytes, far)
    link = DeviceLink(fabric, timeout, gpu, gpu.sm_count)
    group = Group(communicator_on(link, settings), names.fresh(0, n))
    names.enrol(group)
    return group
