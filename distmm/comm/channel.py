"""Small messages between the ranks' hosts, for setting up, growing and closing a group."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from distmm.comm import faults
from distmm.comm.lifelines import Lifelines
from distmm.comm.waiting import Worker, polls
from distmm.errors import PeerTimeoutError

# Notices, which get no answer. No JSON starts like them.
_NOTICE = b"!"
_GOODBYE = _NOTICE + b"goodbye"
# A rank's last message may arrive that much later than the news that it is gone.
_IN_FLIGHT_SECONDS = 0.5


class Channel:
    """Each rank posts JSON messages, which all others read in order. This base serves one rank."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank = rank
        self.size = size
        self.timeout = timeout
        self._peers = [peer for peer in range(size) if peer != rank]
        self._gone: set[int] = set()
        self._blamed: set[int] = set()
        self.lifelines = Lifelines(self._peers)

    def exchange(self, value: Any, during: str) -> list[Any]:
        """Every rank's value, in rank order. `during` names the step in an error."""
        received = {self.rank: json.dumps(value).encode()}
        self._post(received[self.rank])
        for _ in polls(self.timeout):
            lost = self.lifelines.gone(_IN_FLIGHT_SECONDS)
            try:
                for peer in self._peers:
                    if peer not in received and (message := self._next(peer)) is not None:
                        received[peer] = message
            except PeerTimeoutError as error:  # the store's host may have given up on these
                missing = [peer for peer in self._peers if peer not in received]
                raise faults.while_awaiting(error, missing, during) from error.__cause__
            gone = self._gone | (lost - received.keys()) | (self._blamed & self.lifelines.gone())
            if self._blamed and not self._blamed & gone:
                raise faults.timed_out(sorted(self._blamed), self.timeout, during)
            if gone:
                raise faults.departed(sorted(self._blamed & gone or gone), during)
            if len(received) == self.size:
                return [json.loads(received[rank]) for rank in range(self.size)]
        raise faults.timed_out([p for p in self._peers if p not in received], self.timeout, during)

    def blame(self, ranks: Sequence[int]) -> None:
        """Tell the others whom this rank gave up on, so that they don't blame this one."""
        with suppress(PeerTimeoutError):
            self._post(_NOTICE + json.dumps(list(ranks)).encode())

    def say_goodbye(self) -> None:
        if self.rank not in self._gone:
            self._gone.add(self.rank)
            self.lifelines.tell(closed=True)
            with suppress(PeerTimeoutError):
                self._post(_GOODBYE)

    def leave(self, wait: bool) -> list[int]:
        """Say goodbye. Returns the ranks that haven't: at once, or if `wait`, once none can."""
        self.say_goodbye()
        heard = self.lifelines.heard
        try:
            for _ in polls(self.timeout if wait else 0):
                for peer in self._peers:
                    while self._next(peer) is not None:
                        pass
                staying = [peer for peer in self._peers if peer not in self._gone]
                if all(heard[p].exited for p in staying) or any(heard[p].died for p in staying):
                    break
        except PeerTimeoutError:  # the process that carried the messages has exited
            staying = [p for p in self._peers if heard[p].exited or heard[p].died]
        finally:
            self.lifelines.close()
        return staying

    def _next(self, peer: int) -> bytes | None:
        message = None if peer in self._gone else self._fetch(peer)
        if message is None or not message.startswith(_NOTICE):
            return message
        if message == _GOODBYE:
            self._gone.add(peer)
        else:
            self._blamed.update(map(int, json.loads(message.removeprefix(_NOTICE))))
        return None

    def among(self, ranks: Sequence[int]) -> "Channel":
        """Another channel, for the ranks of this one's node. It must be left before this one."""
        return Channel(0, 1, self.timeout)

    def _post(self, message: bytes) -> None:
        """Offer the message to every other rank, without waiting for them."""

    def _fetch(self, peer: int) -> bytes | None:
        """The peer's next message, if it has arrived."""


class StoreChannel(Channel):
    """Over the key-value store of torchrun or of a process group, whatever its backend."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, job: Channel | None = None
    ) -> None:
        """`job` is the channel of all ranks, if this is only a node's."""
        super().__init__(rank, size, timeout)
        # If rank 0 was the store's host, a child that it forked may keep the store's sockets open.
        heard = (job or self).lifelines.heard
        self._worker = Worker(lambda: 0 in heard and heard[0].ended)
        self._suspects = [] if job else [0]  # a node's rank 0 is not the job's
        self._symptom: str | None = None  # of the store's loss
        ordinal = self._ask(store.add, f"distmm/comms/{rank}", 1)
        self.store = dist.PrefixStore(f"distmm/{ordinal}", store)
        self._counts = [0] * size  # messages posted by this rank, and read from each other

    def among(self, ranks: Sequence[int]) -> Channel:
        store = dist.PrefixStore(f"node of {ranks[0]}", self.store)
        return StoreChannel(store, ranks.index(self.rank), len(ranks), self.timeout, self)

    def leave(self, wait: bool) -> list[int]:
        try:
            return super().leave(wait)
        finally:
            self._worker.stop()

    def _post(self, message: bytes) -> None:
        count = self._counts[self.rank]
        self._counts[self.rank] += 1
        self._ask(self.store.set, f"{self.rank}/{count}", message)
        if not message.startswith(_NOTICE) and count >= 2:
            # Every peer has answered the message before this one, so has read the one before that.
            self._ask(self.store.delete_key, f"{self.rank}/{count - 2}")

    def _fetch(self, peer: int) -> bytes | None:
        key = f"{peer}/{self._counts[peer]}"
        if not self._ask(self.store.check, [key]):
            return None
        self._counts[peer] += 1
        return bytes(self._ask(self.store.get, key))

    def _ask(self, request: Callable[..., Any], *arguments: Any) -> Any:
        """Over a link that is down, torch's store waits for ever, whatever its timeout."""
        if self._symptom is not None:  # torch would print a stack trace for each request
            raise faults.store_lost(self._symptom, self._suspects)
        try:
            return self._worker.call(self.timeout, request, *arguments)
        except (dist.DistError, TimeoutError) as error:
            self._symptom = str(error)
            raise faults.store_lost(error, self._suspects) from error


class MpiChannel(Channel):
    """Over an mpi4py communicator. MPI need not be CUDA-aware."""

    _TAG = 32749

    def __init__(self, comm: Any, ranks: Sequence[int], tag: int, timeout: float) -> None:
        super().__init__(ranks.index(comm.Get_rank()), len(ranks), timeout)
        self._comm = comm
        self._ranks = ranks
        self._tag = tag
        self._sends: list[Any] = []

    @classmethod
    def over_copy_of(cls, comm: Any, timeout: float) -> "MpiChannel":
        channel = cls(comm, range(comm.Get_size()), cls._TAG, timeout)
        # Copying a communicator is collective, and a collective can't tell who is missing.
        channel.exchange(None, "init")
        channel._comm, copied = comm.Idup()
        if not any(copied.Test() for _ in polls(timeout)):
            raise PeerTimeoutError(f"a rank stopped during init, for more than {timeout:g} s")
        return channel

    def exchange(self, value: Any, during: str) -> list[Any]:
        """A long message may move only while its sender calls MPI, so this waits for that too."""
        from mpi4py import MPI

        values = super().exchange(value, during)
        for _ in polls(self.timeout):
            if MPI.Request.Testall(self._sends) or self.lifelines.gone():
                break
        return values

    def among(self, ranks: Sequence[int]) -> Channel:
        return MpiChannel(self._comm, ranks, self._TAG + 1, self.timeout)

    def leave(self, wait: bool) -> list[int]:
        from mpi4py import MPI

        if MPI.Is_finalized():
            return []
        staying = super().leave(wait)
        # A copy that may still get messages is kept: they could reach its successor.
        settled = wait and not staying and self._tag == self._TAG
        if settled and any(MPI.Request.Testall(self._sends) for _ in polls(self.timeout)):
            self._comm.Free()
        return staying

    def _post(self, message: bytes) -> None:
        self._sends = [send for send in self._sends if not send.Test()]
        self._sends += [self._comm.Isend(message, self._ranks[p], self._tag) for p in self._peers]

    def _fetch(self, peer: int) -> bytes | None:
        from mpi4py import MPI

        status = MPI.Status()
        arrival = self._comm.Improbe(self._ranks[peer], self._tag, status)
        if arrival is None:
            return None
        buffer = bytearray(status.Get_count(MPI.BYTE))
        received = arrival.Irecv(buffer)
        if not any(received.Test() for _ in polls(self.timeout)):
            raise faults.timed_out([peer], self.timeout)
        return bytes(buffer)
