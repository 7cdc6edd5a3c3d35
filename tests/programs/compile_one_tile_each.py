"""`distmm compile`, with one tile for each writer and dtype. They take the tiles in turn.

Kernels that have no tile, but for the norms, are left out unless the first argument is --untiled.
With --most there, only the writers that send packets and the 16-bit local stores are sampled. The
others then get every tile of at least 128 x 128, where registers are scarce.
"""

import re
import sys
from collections import defaultdict

from distmm.cli import precompile
from distmm.cli.main import main

every_build = precompile._builds
mode = sys.argv.pop(1) if sys.argv[1] in ("--untiled", "--most") else None


def sample(*arguments):
    by_writer = defaultdict(list)
    for build in dict.fromkeys(every_build(*arguments)):
        writer, tiled = re.subn(r"-\d+x\d+x\d+", "", build.label)
        writer += "-64" * build.label.startswith("moe_in_gated-float8_e4m3fn-64x")  # more registers
        if tiled and (mode != "--most" or writer.startswith(("packet", "matmul-bfloat16"))):
            by_writer[writer].append(build)
        elif writer.startswith("norm") or (mode and not (tiled and "64x" in build.label)):
            yield build
    for turn, builds in enumerate(by_writer.values()):
        yield builds[(turn + turn // len(builds)) % len(builds)]


precompile._builds = sample
sys.exit(main(sys.argv[1:]))
