"""One rank of test_namespaces.py. With "cut", the link goes down in the middle of a call."""

import subprocess
import sys

from support.worlds import World

import distmm
from distmm.comm.network import Network

mode, interface, m, n = sys.argv[1:]

with distmm.init(device="cpu", timeout=120) as patient:
    world = World([patient])
    operands = world.operands((int(m), 8), (8, int(n)))
    world.check(operands)
    print(distmm.explain(distmm.matmul_reduce_scatter, *operands[0], patient))

if mode == "cut":
    with distmm.init(device="cpu", timeout=3) as group:
        World([group]).check(operands)
        start = Network.all_to_all

        def cut_and_start(*arguments):
            subprocess.run(["ip", "link", "set", interface, "down"], check=True)
            return start(*arguments)

        if group.rank >= 2:
            Network.all_to_all = cut_and_start
        try:
            World([group]).check(operands)
        except distmm.PeerTimeoutError as error:
            print(f"PeerTimeoutError: {error}")
print("done")
