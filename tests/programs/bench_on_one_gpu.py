"""`distmm bench`, with the settings under which NCCL and PyTorch let ranks share a GPU."""

import os
import sys

from distmm.cli.main import main

os.environ.update(
    NCCL_HOSTID=f"host{os.environ['RANK']}",
    NCCL_SOCKET_IFNAME="lo",
    NCCL_IB_DISABLE="1",
    TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1",
)
sys.exit(main(["bench", "--device", "cuda:0", *sys.argv[1:]]))
