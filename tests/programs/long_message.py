"""Rank 0 sends a long message, and makes no further MPI call until rank 1 has all of it."""

import sys
import time
from pathlib import Path

import distmm
from distmm.comm.group import communicator
from distmm.comm.waiting import polls

arrived, text = Path(sys.argv[1]), "x" * (8 << 20)
with distmm.init(device="cpu") as group:
    time.sleep(0.5 * (group.rank == 0))  # so that rank 1's message is there already
    values = communicator(group).channel.exchange(text * (group.rank == 0), "the test")
    assert values == [text, ""]
    if group.rank == 1:
        arrived.touch()
    assert any(arrived.exists() for _ in polls(20))
