"""The README's examples."""

import re

import pytest
import torch
from support import docs
from support.launching import ROOT

import distmm

ONE_LINE, DIRECT = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_the_one_line_reaches_transformers():
    pytest.importorskip("transformers", minversion="5.27")
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    before = ALL_PARALLEL_STYLES["rowwise"]
    try:
        docs.run(ONE_LINE)
        assert ALL_PARALLEL_STYLES["rowwise"] is not before
    finally:
        distmm.transformers.disable()


def test_the_direct_call():
    names = docs.run(DIRECT)
    expected = names["a"][:8].double() @ names["weight"].double().T
    torch.testing.assert_close(names["y"][:8], expected.bfloat16(), rtol=2**-7, atol=1e-3)
