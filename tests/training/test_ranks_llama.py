import re

from support.training import Collectives

from examples import train_llama


def test_the_loss_follows_one_process(mesh, capsys):
    with Collectives() as seen:
        assert train_llama.compare(mesh, steps=1)
    # Each of two blocks has a gated MLP, whose forward pass keeps the activation's input.
    assert seen.counts["all_gather_matmul_keeping"] == 2
    assert seen.counts["all_gather_matmul"] + 2 == seen.counts["matmul_reduce_scatter"] == 2 * 4 + 1
    capsys.readouterr()
    assert train_llama.compare(mesh, steps=50)
    if mesh.get_rank() == 0:
        losses = dict(re.findall(r"^ +(\d+) +([\d.]+)", capsys.readouterr().out, re.M))
        assert float(losses["50"]) < 0.6 * float(losses["1"])
