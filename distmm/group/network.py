"""A process group of distmm's own, for ranks that can't map each other's memory.

It is built on a store directly, so torch.distributed's global state stays the caller's.
"""

import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distmm.errors import PeerTimeoutError
from distmm.group.channel import Channel, StoreChannel


class Network:
    """Connects at its first use, which is collective."""

    def __init__(self, channel: Channel, backend: str, one_node: bool) -> None:
        self.backend = backend
        self._channel = channel
        self._one_node = one_node
        self._timeout = timedelta(seconds=channel.timeout)
        self._process_group: Any = None

    def all_to_all(
        self, sent: torch.Tensor, send_bytes: Sequence[int], receive_bytes: Sequence[int]
    ) -> torch.Tensor:
        """Move bytes, and nothing more: sums are the caller's, in its own order."""
        device = sent.device
        if self.backend == "gloo":
            sent = sent.cpu()
        received = sent.new_empty(sum(receive_bytes))
        try:
            if self._process_group is None:
                self._process_group = self._connect()
            self._process_group.alltoall_base(
                received, sent, list(receive_bytes), list(send_bytes), dist.AllToAllOptions()
            ).wait()
        except RuntimeError as error:
            # The backend can't say who is missing, but a roll call can.
            self._channel.exchange(None, f"a transfer by {self.backend}")
            raise PeerTimeoutError(f"a transfer by {self.backend} failed: {error}") from error
        return received.to(device)

    def close(self, abandon: bool) -> None:
        process_group, self._process_group = self._process_group, None
        if process_group is not None and self.backend == "nccl":
            process_group.abort() if abandon else process_group.shutdown()

    def _connect(self) -> Any:
        channel = self._channel
        store = dist.PrefixStore("network", self.store())
        if self.backend == "gloo":
            return dist.ProcessGroupGloo(store, channel.rank, channel.size, self._timeout)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        return dist.ProcessGroupNCCL(store, channel.rank, channel.size, options)

    def store(self) -> dist.Store:
        """One that all ranks reach. Collective."""
        channel = self._channel
        if isinstance(channel, StoreChannel):
            return channel.store
        if channel.rank == 0:
            host = "localhost" if self._one_node else socket.gethostname()
            store = dist.TCPStore(
                host, 0, is_master=True, timeout=self._timeout, wait_for_workers=False
            )
            channel.exchange([host, store.port], "the start of a process group")
            return store
        host, port = channel.exchange(None, "the start of a process group")[0]
        return dist.TCPStore(str(host), int(port), timeout=self._timeout)
