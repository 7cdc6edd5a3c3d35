"""The README's examples."""

import pytest
import torch
from support import docs

import distmm


def test_the_one_line_reaches_transformers():
    pytest.importorskip("transformers", minversion="5.27")
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    before = ALL_PARALLEL_STYLES["rowwise"]
    try:
        docs.run(docs.example("README.md", "distmm"))
        assert ALL_PARALLEL_STYLES["rowwise"] is not before
    finally:
        distmm.transformers.disable()


def test_the_direct_call():
    names = docs.run(docs.example("README.md", "distmm", place=1))
    expected = names["a"][:8].double() @ names["weight"].double().T
    torch.testing.assert_close(names["y"][:8], expected.bfloat16(), rtol=2**-7, atol=1e-3)
