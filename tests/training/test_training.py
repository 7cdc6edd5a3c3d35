"""Starts the other files' tests on several ranks, and runs the example."""

import re

import pytest
from support import downloads
from support.launching import launch
from support.machine import DEVICE


def run_ranks(ranks, files, markers, **settings):
    paths = [f"tests/training/test_ranks_{name}.py" for name in files]
    flags = ["-q", "-p", "no:cacheprovider", "-m", markers]
    _, output = launch("torchrun", ranks, "-m", "pytest", *flags, *paths, **settings)
    counts = [int(count) for count in re.findall(r"(\d+) passed", output)]
    assert len(counts) == ranks and len(set(counts)) == 1, output
    return counts[0]


def test_two_ranks():
    markers = "not compiles" if DEVICE == "cuda" else ""
    files = [
        "gradients",
        "pipelines",
        "operators",
        "checkpoints",
        "styles",
        "gated",
        "fallbacks",
        "symm_mem",
        "async_tp",
        "llama",
        "experts",
        "guide",
        "whole_layer",
    ]
    assert run_ranks(2, files, markers) > 100


def test_transformers_on_three_ranks():
    """Without the pretrained model, this skips only after the other cases have passed."""
    files = ["transformers", "transformers_experts", "transformers_fp8"]
    least = 62 if DEVICE == "cuda" else 65  # transformers dequantises only with no GPU
    try:
        model, settings = downloads.smollm()
    except pytest.skip.Exception:
        assert run_ranks(3, files, "not pretrained") >= least
        raise
    assert run_ranks(3, files, "", DISTMM_TEST_SMOLLM=model, **settings) >= least + 2


def test_four_ranks():
    """Here some shards are empty. Ranks that share a GPU take turns on it, and so do less."""
    markers = "grid" if DEVICE == "cuda" else "grid or empty_shards"
    assert run_ranks(4, ["fsdp", "gradients"], markers) >= 2


@pytest.mark.skipif(DEVICE == "cuda", reason="test_two_ranks trains it without a second NCCL start")
def test_the_example_as_a_program():
    _, output = launch("torchrun", 2, "examples/train_llama.py", "--device", "cpu", "--steps", 2)
    assert "the loss follows" in output
