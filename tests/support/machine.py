"""What the tests run on: the GPU where there is one, unless DISTMM_TEST_DEVICE says cpu."""

import os

import torch

DEVICE = os.environ.get("DISTMM_TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
HOPPER = DEVICE == "cuda" and torch.cuda.get_device_capability() == (9, 0)
