"""Show versions, devices, which ranks reach which, and the kernels chosen."""

import argparse
import socket
from collections import defaultdict
from typing import Any

import torch
from cuda.bindings import driver as cu
from rich.console import Console
from rich.table import Table

import distmm
from distmm.bench.report import versions
from distmm.cli.options import add_device
from distmm.comm.devices import describe
from distmm.comm.group import communicator
from distmm.comm.topology import node_of
from distmm.jit import cache, driver
from distmm.kernels.call import FP8, default_out_dtype
from distmm.registry import OPERATIONS

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": FP8}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)


def run(options: argparse.Namespace) -> int:
    with distmm.init(device=options.device) as group:
        own = [socket.gethostname(), str(group.device), str(describe(group.device))]
        everyone = communicator(group).channel.exchange(own, "distmm info")
        if group.rank == 0:
            console = Console(highlight=False, markup=False)
            for name, value in {**versions(), "kernel cache": cache.directory()}.items():
                console.print(f"{name}: {value}", soft_wrap=True)
            if torch.cuda.is_available():
                console.print(_gpus())
            console.print(_ranks(group, everyone))
            console.print(_kernels(group))
    return 0


def _gpus() -> Table:
    table = Table("GPU", "model", "arch", "peer access to", title="GPUs that rank 0 sees")
    indices = range(torch.cuda.device_count())
    for index in indices:
        found = torch.cuda.get_device_properties(index)
        others = (j for j in indices if j != index)
        peers = [j for j in others if driver.check(cu.cuDeviceCanAccessPeer(index, j))]
        arch = driver.arch_name(found.major * 10 + found.minor)
        table.add_row(str(index), found.name, arch, ", ".join(map(str, peers)) or "none")
    return table


def _ranks(group: distmm.Group, everyone: list[Any]) -> Table:
    comm = communicator(group)
    link = comm.node_link
    table = Table("rank", "host", "device", "kind", "reaches", title="Ranks")
    for rank, facts in enumerate(everyone):
        if link is None or (comm.unlinked and not comm.node_by_node):
            reach = f"all by {comm.network.backend}: {comm.unlinked}"
        else:
            node = node_of(comm.nodes, rank)
            others = f", the others by {comm.network.backend}" if comm.node else ""
            reach = f"{', '.join(map(str, node))} by {link.fabric.name}{others}"
        table.add_row(str(rank), *map(str, facts), reach)
    return table


def _kernels(group: distmm.Group) -> Table:
    """Dtypes that an operation treats alike share a row."""
    table = Table(title=f"Kernels, for {', '.join(_DTYPES)}")
    for column in ("operation", "dtypes", "kernel", "transport"):
        table.add_column(column, no_wrap=column in ("operation", "kernel"), overflow="fold")
    for function, operation in sorted(OPERATIONS.items(), key=lambda item: item[1].name):
        rows = defaultdict(list)
        for name, dtype in _DTYPES.items():
            choice = distmm.explain(function, **_sample(operation, dtype, group))
            kernel = choice.kernel.__name__ + "\n(a fallback)" * choice.fallback
            rows[kernel, choice.transport].append(name)
        for (kernel, transport), dtypes in rows.items():
            which = "all" if len(rows) == 1 else ", ".join(dtypes)
            table.add_row(operation.name, which, kernel, transport)
    return table


def _sample(operation: Any, dtype: torch.dtype, group: distmm.Group) -> dict[str, Any]:
    """A value for each argument that the operation requires, and the group if it takes one."""
    square = torch.empty(64, 64, dtype=dtype, device=group.device)
    values = {"a": square, "b": square, "group": group}
    values["weight"] = square.new_empty(64, dtype=default_out_dtype(dtype))
    if "offsets" in operation.arguments:
        values |= {"b": square[None], "offsets": square.new_zeros(1, dtype=torch.int32)}
    if "w_in" in operation.arguments:
        x = square.new_empty(64, 64, dtype=default_out_dtype(dtype))
        values |= {"x": x, "expert_ids": x[:, :1].int(), "expert_weights": x[:, :1]}
        values |= {"w_in": square[None], "w_out": square[None, :32]}
    return {name: value for name, value in values.items() if name in operation.arguments}
