"""`distmm compile`, with one tile for each writer and dtype. They take the tiles in turn."""

import re
import sys
from collections import defaultdict

from distmm.cli import precompile
from distmm.cli.main import main

every_build = precompile._builds


def sample(*arguments):
    by_writer = defaultdict(list)
    for build in dict.fromkeys(every_build(*arguments)):
        writer, tiled = re.subn(r"-\d+x\d+x\d+", "", build.label)
        if tiled:
            by_writer[writer].append(build)
    for turn, builds in enumerate(by_writer.values()):
        yield builds[(turn + turn // len(builds)) % len(builds)]


precompile._builds = sample
sys.exit(main())
