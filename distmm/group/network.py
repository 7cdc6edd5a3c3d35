"""A process group of distmm's own, for ranks that can't map each other's memory.

It is built on a store directly, so torch.distributed's global state stays the caller's.
"""

import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from distmm.errors import PeerTimeoutError
from distmm.group.channel import Channel, StoreChannel
from distmm.group.waiting import for_torch

Tensor = torch.Tensor

# NCCL's kernels run beside the matmul, which leaves a pair of SMs free for each of their blocks.
NCCL_BLOCKS = 4
# What a rank says on the channel after a failed transfer.
ROLL_CALL = "roll call"
# The transfer has had its timeout already, and has failed on the live ranks at about the same time.
_ROLL_CALL_SECONDS = 10
# With this, torch ends a failed transfer's kernels but not the process.
_NCCL_HANDLING = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")


class Network:
    """Connects at its first use, which is collective."""

    def __init__(self, channel: Channel, backend: str, one_host: bool) -> None:
        self.backend = backend
        self.bytes_sent = [0] * channel.size  # to each rank
        self._channel = channel
        self._one_host = one_host
        self._timeout = for_torch(channel.timeout)
        self._process_group: Any = None

    def connect(self, device: torch.device) -> None:
        """NCCL sets up on a link's first use, and must not do so behind a kernel that waits."""
        if self._process_group is not None:
            return
        with self._roll_call_on_failure():
            self._process_group = self._new_process_group()
        if self.backend == "nccl":
            ones = [1] * self._channel.size
            self._start(torch.zeros(len(ones), dtype=torch.uint8, device=device), ones, ones)()

    def all_to_all(
        self, sent: Sequence[Tensor], receive_bytes: Sequence[int]
    ) -> Callable[[], Sequence[Tensor]]:
        """Start to send `sent[r]` to rank r. The function returned waits, and gives what came.

        This only moves bytes: sums are the caller's, in its own order.
        """
        parts = [part.contiguous().view(-1).view(torch.uint8) for part in sent]
        self.connect(parts[0].device)
        for rank, part in enumerate(parts):
            self.bytes_sent[rank] += len(part)
        return self._start(torch.cat(parts), [len(part) for part in parts], receive_bytes)

    def fault(self) -> PeerTimeoutError | None:
        """The failure of a queued NCCL transfer. Gloo's are raised as they happen."""
        if self.backend != "nccl" or self._process_group is None:
            return None
        error = self._process_group.get_error()
        return self._culprit(error.name.lower()) if int(error) else None

    def close(self, abandon: bool) -> None:
        held, self._process_group = [self._process_group], None
        if held[0] is not None and self.backend == "nccl":
            held[0].abort() if abandon else held[0].shutdown()
        elif held[0] is not None and abandon:
            # Gloo's destructor waits for the transfers under way.
            threading.Thread(target=held.clear, daemon=True).start()

    def store(self) -> dist.Store:
        """One that all ranks reach. Collective."""
        channel = self._channel
        if isinstance(channel, StoreChannel):
            return channel.store
        if channel.rank == 0:
            host = "localhost" if self._one_host else socket.gethostname()
            store = dist.TCPStore(
                host, 0, is_master=True, timeout=self._timeout, wait_for_workers=False
            )
            channel.exchange([host, store.port], "the start of a process group")
            return store
        address = channel.exchange(None, "the start of a process group")[0]
        if address == ROLL_CALL:
            raise PeerTimeoutError("rank 0 could not start a store; look there for the cause", [0])
        host, port = address
        return dist.TCPStore(str(host), int(port), timeout=self._timeout)

    def _start(
        self, sent: Tensor, send_bytes: Sequence[int], receive_bytes: Sequence[int]
    ) -> Callable[[], Sequence[Tensor]]:
        device = sent.device
        if self.backend == "gloo":
            sent = sent.cpu()
        received = sent.new_empty(sum(receive_bytes))
        if received.is_cuda:
            received.fill_(0xFF)  # NaN in every dtype, should the transfer be ended early
        with self._roll_call_on_failure():
            work = self._process_group.alltoall_base(
                received, sent, list(receive_bytes), list(send_bytes), dist.AllToAllOptions()
            )

        def finish() -> Sequence[Tensor]:
            with self._roll_call_on_failure():
                work.wait()
            return list(received.to(device).split(list(receive_bytes)))

        return finish

    @contextmanager
    def _roll_call_on_failure(self) -> Iterator[None]:
        try:
            yield
        except PeerTimeoutError:
            raise
        except RuntimeError as error:
            raise self._culprit(str(error)) from error

    def _culprit(self, symptom: str) -> PeerTimeoutError:
        """The backend can't say who is missing, but a roll call can."""
        try:
            self._channel.exchange(ROLL_CALL, f"a transfer by {self.backend}", _ROLL_CALL_SECONDS)
        except PeerTimeoutError as missing:
            return missing
        return PeerTimeoutError(
            f"a transfer by {self.backend} failed though every rank is alive, so check the "
            f"network between them: {symptom}"
        )

    def _new_process_group(self) -> Any:
        channel = self._channel
        store = dist.PrefixStore("network", self.store())
        if self.backend == "gloo":
            return dist.ProcessGroupGloo(store, channel.rank, channel.size, self._timeout)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        options.config.max_ctas = NCCL_BLOCKS
        with _variable(*_NCCL_HANDLING):
            return dist.ProcessGroupNCCL(store, channel.rank, channel.size, options)


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
