"""The documentation's examples for several ranks."""

from contextlib import suppress

import pytest
import torch
from support import data, docs
from support.worlds import open_world

import distmm

pytestmark = pytest.mark.sample


@pytest.fixture(scope="module")
def launched():
    with open_world(None) as opened:
        yield opened


def test_the_first_calls(launched):
    rank = launched.groups[0].rank
    torch.manual_seed(rank)
    found = docs.run(docs.example("interface.md", "Interface"))
    own = found["a"].cpu().double() @ found["b"].cpu().double()
    exact = torch.tensor(launched.from_every_rank(own.tolist())).sum(0)
    assert (found["whole"].cpu() - exact).norm() < 2**-7 * exact.norm()
    data.assert_same(found["shard"], launched.shards(found["whole"])[rank])
    assert launched.size != 4 or len(found["shard"]) == (3, 3, 3, 1)[rank]


def test_the_call_that_the_architecture_follows(launched):
    source = docs.example("architecture.md", "Architecture")
    operands = launched.operands((64, 8), (8, 64))

    def call(group):
        a, b = operands[group.rank]
        return docs.run(source, distmm=distmm, a=a, b=b, group=group)["shard"]

    launched.expect(launched.run(call), operands)


def test_the_missing_rank_is_printed(launched, capsys):
    if launched.size == 1:
        pytest.skip("one rank has no peer to miss; test_launchers.py runs this on several")
    x, culprit = torch.ones(8, 8), launched.size - 1
    with suppress(InterruptedError), distmm.init(device="cpu", timeout=120) as group:
        launched.from_every_rank("has its group")
        if group.rank == culprit:
            raise InterruptedError
        docs.run(docs.example("errors.md", "Errors"), distmm=distmm, a=x, b=x, group=group)
        assert capsys.readouterr().out == f"these ranks are missing: ({culprit},)\n"
