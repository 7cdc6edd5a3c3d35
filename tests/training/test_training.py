"""Starts the other files' tests on several ranks, and runs the example."""

import re

import pytest
from support.launching import launch
from support.machine import DEVICE


def run_ranks(ranks, files, selection):
    paths = [f"tests/training/test_ranks_{name}.py" for name in files]
    flags = ["-q", "-p", "no:cacheprovider", "-k", selection]
    _, output = launch("torchrun", ranks, "-m", "pytest", *flags, *paths)
    counts = [int(count) for count in re.findall(r"(\d+) passed", output)]
    assert len(counts) == ranks and len(set(counts)) == 1, output
    return counts[0]


def test_two_ranks():
    # These spend their time in torch's compiler, whatever the device.
    selection = "not (dynamic or inductor or uneven_length_next)" if DEVICE == "cuda" else ""
    files = ["gradients", "operators", "styles", "symm_mem", "llama"]
    assert run_ranks(2, files, selection) > 100


def test_four_ranks():
    """Here some shards are empty. Ranks that share a GPU take turns on it, and so do less."""
    scattered = "(test_reduce_scatter or test_all_gather) and float64"
    selection = "fsdp" if DEVICE == "cuda" else f"fsdp or ({scattered}) or (test_norms and rms)"
    assert run_ranks(4, ["fsdp", "gradients"], selection) >= 2


@pytest.mark.skipif(DEVICE == "cuda", reason="test_two_ranks trains it without a second NCCL start")
def test_the_example_as_a_program():
    _, output = launch("torchrun", 2, "examples/train_llama.py", "--device", "cpu", "--steps", 2)
    assert "the loss follows" in output
