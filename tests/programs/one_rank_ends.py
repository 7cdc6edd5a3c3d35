"""Runs jobs in which one rank ends or is slow, and prints what each rank saw as a line of JSON.

The ranks are forks of this process, which spares each the imports. They have no launcher, which
would end them all at once, and rank 0 hosts their store.
"""

import atexit
import ctypes
import json
import os
import signal
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import torch
from support.launching import free_port

import distmm
from distmm.comm import host_link
from distmm.comm.channel import Channel

PATIENCE = 600
SLOW_SECONDS = 2


class Job(NamedTuple):
    how: str  # the name of what the odd rank does
    odd: int = 2
    before: str = "call"  # what the others do next
    nodes: str = "aaa"  # of each rank


def note(job, **facts):
    line = {"job": job, "rank": int(os.environ["RANK"]), "at": time.monotonic(), **facts}
    os.write(1, json.dumps(line).encode() + b"\n")


def multiply(group, m=64, calls=1, wait=True):
    x = torch.ones(m, 64, dtype=torch.bfloat16, device=group.device)
    results = [distmm.matmul_all_reduce(x, x[:64], group) for _ in range(calls)]
    if wait:
        if group.device.type == "cuda":
            torch.cuda.synchronize()  # a wait of the driver's, which distmm can't look up from
        group.synchronize()
        assert all(result.eq(64 * group.size).all() for result in results)


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def killed_with_a_child():
    if os.fork() == 0:  # as a DataLoader's worker, it outlives its parent
        time.sleep(100)  # until the job's process group is killed
        os._exit(0)
    killed()


def exits():
    sys.exit(0)


def exits_quickly():
    atexit._run_exitfuncs()
    os._exit(0)


def raises():
    raise KeyError("the odd rank is told to raise")


def sleeps():
    time.sleep(SLOW_SECONDS)


def holds_the_gil():
    ctypes.PyDLL(None).sleep(SLOW_SECONDS)


def is_stopped():
    own = os.getpid()
    if os.fork() == 0:
        time.sleep(SLOW_SECONDS)
        os.kill(own, signal.SIGCONT)
        os._exit(0)
    os.kill(own, signal.SIGSTOP)


def dawdle_in_waits():
    """So that the odd rank has gone by the time that this one looks at what it sent."""
    polls = host_link.polls
    host_link.HostLink._complete = lambda link: False
    host_link.polls = lambda timeout: time.sleep(0.2) or polls(timeout)


def end_within_growth(job, rank):
    """The others have passed the call's barrier between nodes, and then need the store."""
    exchange = Channel.exchange

    def exchange_late(*arguments):
        time.sleep(0.2 if rank == job.odd else 0.8 - 0.1 * rank)  # higher ranks come first
        if rank == job.odd:
            note(job, ending=True)
            globals()[job.how]()
        return exchange(*arguments)

    Channel.exchange = exchange_late


def rank_of(job, device):
    group = distmm.init(device=device, timeout=PATIENCE)
    multiply(group)
    grows = job.before.endswith("growth")
    if grows:
        with distmm.init(device=device) as other:  # waits out the compile
            multiply(other, 16384)
    if job.before == "finish":
        if group.rank == job.odd:
            multiply(group, wait=False)
        else:
            dawdle_in_waits()
            time.sleep(0.5)
    if job.before == "mid_growth":
        end_within_growth(job, group.rank)
    elif group.rank == job.odd:
        if job.before == "call" and device == "cuda":
            multiply(group, calls=2, wait=False)
        time.sleep(0.2 * (job.before != "finish"))
        note(job, ending=True)
        globals()[job.how]()
    if job.before == "late_call":  # the first to make it find the odd rank's sockets closed
        time.sleep(0.5 + SLOW_SECONDS * (group.rank == 1))
    try:
        if job.before == "init":
            distmm.init(device=device, timeout=PATIENCE if group.rank == 1 else 2)
        elif job.before != "close":
            ahead = 2 * (group.rank == job.odd and device == "cuda")
            calls = 8 - ahead if job.before == "call" else 1
            multiply(group, 16384 if grows else 64, calls)
        group.close()
        note(job, error=None)
    except distmm.PeerTimeoutError as error:
        note(job, error=str(error), ranks=error.ranks)
        with suppress(distmm.PeerTimeoutError):
            group.close()
    assert torch.ones(3, device=device).sum() == 3
    note(job, done=True)
    if device == "cpu":
        os._exit(0)  # torch's own exit takes a second


def start(job, device):
    port = free_port()
    ranks = []
    for rank, node in enumerate(job.nodes):
        if pid := os.fork():
            ranks.append(pid)
            continue
        os.setpgid(0, 0)
        signal.alarm(100)
        os.environ.update(
            RANK=str(rank),
            WORLD_SIZE=str(len(job.nodes)),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=port,
            DISTMM_NODE=node,
        )
        if device == "cuda":
            from support.machine import share_one_gpu

            share_one_gpu()
        rank_of(job, device)
        sys.exit(0)
    return ranks


for fields in json.loads(sys.argv[2]):
    job = Job(*fields)
    pids = start(job, sys.argv[1])
    # Unreaped, they keep their process groups' numbers.
    ends = [os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT) for pid in pids]
    for pid in pids:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    print(json.dumps({"job": job, "statuses": [end.si_status for end in ends]}), flush=True)
