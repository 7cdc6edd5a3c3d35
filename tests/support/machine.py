"""What the tests run on: the GPU where there is one, unless DISTMM_TEST_DEVICE says cpu."""

import os

import torch

DEVICE = os.environ.get("DISTMM_TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
HOPPER = DEVICE == "cuda" and torch.cuda.get_device_capability() == (9, 0)
# Whether to run every job, build and case, where the default is a sample.
FULL = bool(os.environ.get("DISTMM_TEST_FULL"))
# The sweep draws its options from it.
SEED = os.environ.get("DISTMM_TEST_SEED", "0")


def share_one_gpu():
    """The settings under which NCCL and PyTorch let ranks share a GPU."""
    os.environ.update(
        NCCL_HOSTID=f"host{os.getpid()}",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1",
    )
