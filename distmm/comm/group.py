"""The ranks that compute together."""

import itertools
import operator
import threading
import warnings
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import TracebackType
from typing import Any, ClassVar, TypeVar

import torch

from distmm.comm import faults, names
from distmm.comm.channel import Channel
from distmm.comm.devices import capturing
from distmm.comm.link import Link
from distmm.comm.memory import SharingError
from distmm.comm.network import ROLL_CALL, Network
from distmm.comm.topology import Nodes, node_of
from distmm.comm.workspace import Need
from distmm.errors import DistmmError, PeerTimeoutError
from distmm.registry import Device
from distmm.splits import chunk_counts

_Group = TypeVar("_Group", bound="Group")

_KEPT_SIGNATURES = 4096

_ordinals = itertools.count()


@dataclass(frozen=True)
class Settings:
    """The arguments of `init` that all ranks share."""

    batch_invariant: bool = False
    strict: bool = False
    max_workspace_bytes: int | None = None


class Team:
    """A group's working parts, for operations and kernels."""

    def __init__(
        self,
        channel: Channel,
        device: torch.device,
        target: Device,
        settings: Settings,
        network: Network,
        lock: AbstractContextManager[Any] | None = None,
    ) -> None:
        self.channel = channel
        self.device = device
        self.target = target  # the fields that all the ranks' devices share
        self.settings = settings
        self.network = network
        self.lock = lock or threading.RLock()
        self.link: Link[Any] | None = None
        self.unlinked: str | None = None  # why calls can't use the link
        self.failed_check: str | None = None  # why no rank may use a kernel that checks itself
        self.nodes: Nodes = (tuple(range(channel.size)),)
        self.node: Group | None = None  # the ranks of this one's node, if there are several nodes
        self.node_by_node = False
        self.is_node = False  # of a larger group, which does the reporting
        self._confirmed: set[str] = set()
        self.plans: dict[Hashable, Any] = {}
        self.closed = False
        self._fault: DistmmError | None = None  # set once the caller has been told

    def fall_back(self, reason: str, warn: bool) -> None:
        """Stop using the link, as every rank does at this point."""
        self.unlinked = reason
        self.node_by_node = False
        self.plans.clear()
        if warn and self.channel.rank == 0 and not self.settings.strict and not self.is_node:
            warnings.warn(
                f"distmm falls back to {self.network.backend}, which is slower: {reason}",
                RuntimeWarning,
                stacklevel=4,
            )

    def check(self) -> None:
        if self.closed:
            raise ValueError("the group is closed; make a new one with distmm.init")
        if self._fault is None and (fault := self._recorded_fault()):
            self._note(fault)
        if self._fault is not None:
            raise self._fault.with_traceback(None)

    def run(self, step: Callable[..., None], args: tuple[Any, ...] = ()) -> None:
        """Take a collective step. After a fault in one, the group refuses all others."""
        with self.lock:
            self.check()
            try:
                step(*args)
            except faults.FAULTS as fault:
                self._note(fault)
                raise

    @property
    def node_link(self) -> Link[Any] | None:
        """To the ranks of this one's node, which may be all."""
        return self.link if self.node is None else self.node._team.link

    @property
    def rehearsing(self) -> bool:
        return self.link is not None and self.link.rehearsing

    def rehearse(self, step: Callable[..., None], args: tuple[Any, ...] = ()) -> None:
        """Where one thread drives all ranks, take a new step once with no collective launch.

        That loads its kernels and makes its room. Either could wait for the GPU, which it must not
        once this rank's kernel is waiting for a rank that the thread has yet to reach.
        """
        if (
            self.link is not None
            and self.link.fabric.one_thread
            and not capturing(self.device.index)
        ):
            with self.lock, self.link.rehearsal():
                self.run(step, args)

    def make_room(self, signature: str, need: Need) -> None:
        """Grow the workspace, this rank's node's if it has one, to serve the need from now on."""
        team = self if self.node is None else self.node._team
        link = team.link
        if link is None or team.unlinked is not None:
            return

        def reserve() -> None:
            try:
                workspace = link.reserve(signature, need)
            except PeerTimeoutError as error:
                raise error if team is self else self._from_node(error) from None
            # Spare room may have served it, which a later workspace wouldn't keep.
            workspace.need = Need(*map(max, workspace.need, need))

        try:
            self.run(reserve)
        except SharingError as error:
            team.fall_back(str(error), warn=True)  # other nodes hear of it at the next new call

    def confirm_node_links(self, signature: str) -> None:
        """If any node lost its link in making room for this call, raise `SharingError` on all."""
        assert self.node is not None
        if signature in self._confirmed:
            return
        if len(self._confirmed) >= _KEPT_SIGNATURES:
            self._confirmed.clear()
        self._confirmed.add(signature)
        for rank, reason in enumerate(self.channel.exchange(self.node._team.unlinked, "the call")):
            if reason:
                raise SharingError(f"on the node of rank {rank}, its {reason}")

    def barrier(self, signature: str) -> None:
        """Compare this call with the other ranks', and move no data."""
        if self.link is not None and self.unlinked is None:
            self.link.barrier(signature)
            return
        signatures = self.channel.exchange(signature, "the call")
        if ROLL_CALL in signatures:
            raise PeerTimeoutError(
                f"an earlier transfer by {self.network.backend} failed on rank "
                f"{signatures.index(ROLL_CALL)}, so check the network between the ranks"
            )
        if any(theirs != signature for theirs in signatures):
            raise faults.mismatch([str(theirs) for theirs in signatures])

    def synchronize(self) -> None:
        if self.link is not None:
            self.link.synchronize()
        else:
            self._wait_for_stream()

    def close(self, abandon: bool) -> None:
        with self.lock:
            if self.closed:
                return
            abandon = abandon or self._fault is not None
            unreported = None
            if not abandon and self.unlinked is not None:
                self._wait_for_stream()
                unreported = self._recorded_fault()
            self.closed = True
            self.plans.clear()
            # First, since a stuck transfer would hold up the link's wait for the GPU.
            self.network.close(abandon or unreported is not None)
            link, self.link = self.link, None
            if link is not None:
                unreported = link.depart(abandon) or unreported
                link.fabric.unmap()
            failed = abandon or unreported is not None
            self.channel.say_goodbye()  # before waiting for the node, whose ranks may wait for this
            if self.node is not None:
                try:
                    self.node._team.close(failed)
                except DistmmError as error:
                    unreported, failed = self._from_node(error), True
            staying = self.channel.leave(wait=not failed)
            # Memory that a peer may still write to stays allocated until the process ends.
            if link is not None and not staying:
                link.fabric.free()
        if unreported is not None and not abandon:
            raise unreported
        if staying and not failed:
            raise faults.timed_out(staying, self.channel.timeout, "the closing of the group")

    def _wait_for_stream(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _note(self, fault: DistmmError) -> None:
        self._fault = fault
        if isinstance(fault, PeerTimeoutError) and fault.ranks:
            self.channel.blame(fault.ranks)

    def _recorded_fault(self) -> DistmmError | None:
        fault = None if self.link is None else self.link.fault()
        if fault is not None or self.unlinked is None:
            return fault
        if self.node is not None and (fault := self.node._team._recorded_fault()):
            return self._from_node(fault)
        return self.network.fault()

    def _from_node(self, fault: DistmmError) -> DistmmError:
        if not isinstance(fault, PeerTimeoutError):
            return fault
        return faults.renumbered(fault, node_of(self.nodes, self.channel.rank))


class Group:
    """The ranks that compute together. `distmm.init` makes one; it is a context manager."""

    # Set by distmm.ops.preparation, which knows the operations.
    _preparation: ClassVar[Any]

    def __init__(self, team: Team, rank: int, size: int) -> None:
        self._team = team
        self._rank = rank
        self._size = size
        self._name = names.compose(f"distmm{next(_ordinals)}", rank, size)
        names.enrol(self)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def device(self) -> torch.device:
        return self._team.device

    @property
    def name(self) -> str:
        """What the operators take. It is unique within this process."""
        return self._name

    @property
    def workspace_bytes(self) -> int:
        """The memory that this rank holds for its peers' partials."""
        link = self._team.node_link
        return 0 if link is None else link.fabric.workspace_bytes

    def counts(self, n: int) -> list[int]:
        """Each rank's share of a length `n` by default: what `torch.chunk` gives."""
        try:
            n = n if isinstance(n, (int, torch.SymInt)) else operator.index(n)  # stays symbolic
        except TypeError:
            raise TypeError(f"n must be an integer, not {n!r}") from None
        if n < 0:
            raise ValueError(f"n must not be negative, but is {n}")
        return list(chunk_counts(n, self._size))

    def prepare(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Get ready for `function(*args, **kwargs)`, and for the same call with any smaller M.

        Collective. It compiles and loads the kernels and grows the workspace, so that those calls
        may then be captured in CUDA graphs. It changes none of the arguments.
        """
        self._preparation(self, function, args, kwargs).carry_out()

    def workspace_needed(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> int:
        """What `workspace_bytes` would be after that `prepare` on a new group.

        Runs nothing, and involves no other rank.
        """
        return int(self._preparation(self, function, args, kwargs).workspace_bytes())

    def check(self) -> None:
        """Raise a fault that a finished call recorded. Doesn't wait."""
        self._team.check()

    def synchronize(self) -> None:
        """Wait for the group's calls and the current stream, then `check`."""
        self._team.check()
        try:
            self._team.synchronize()
        finally:
            self._team.check()

    def close(self) -> None:
        """Release the group, with the other ranks, and raise a fault not yet reported.

        Graphs that captured its calls must not be replayed afterwards.
        """
        self._team.close(abandon=False)

    def __enter__(self: _Group) -> _Group:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._team.close(abandon=kind is not None)

    def __repr__(self) -> str:
        state = ", closed" if self._team.closed else ""
        return f"Group(rank={self._rank}, size={self._size}, device={self.device}{state})"
