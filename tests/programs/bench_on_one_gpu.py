"""`distmm bench` on ranks that share a GPU."""

import sys

from support.machine import share_one_gpu

from distmm.cli.main import main

share_one_gpu()
sys.exit(main(["bench", "--device", "cuda:0", *sys.argv[1:]]))
