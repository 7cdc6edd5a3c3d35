"""One model under torch's parallel styles and under ours."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel

from examples.train_llama import Block
from support.machine import DEVICE
from support.training import leaf

OLDER_TORCH = torch.__version__ < "2.13"


def build(make, plan, mesh, styles, dtype=torch.float64):
    """`plan(styles)` takes its classes from `styles`."""
    torch.manual_seed(0)
    return parallel.parallelize_module(make().to(DEVICE, dtype), mesh, plan(styles))


def block(mesh, styles, local=True, dtype=torch.float64, bias=True):
    """A Llama block under the usual plan. With `local`, its input and output are plain tensors."""

    def plan(styles):
        gather = styles.PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate()
        )
        scatter = styles.RowwiseParallel(output_layouts=Shard(1), use_local_output=local)
        return {
            "*_norm": parallel.SequenceParallel(),
            **dict.fromkeys(["attention", "ffn"], gather),
            **dict.fromkeys(["attention.w[qkv]", "ffn.gate", "ffn.up"], styles.ColwiseParallel()),
            **dict.fromkeys(["attention.wo", "ffn.down"], scatter),
        }

    return build(lambda: Block(bias), plan, mesh, styles, dtype)


def step(model, x, call=None, seed=0):
    """The output and all gradients by name, each with its layout if it is a DTensor."""
    x = x.detach().requires_grad_(x.is_floating_point())
    y = model(x) if call is None else call(x)
    own = y.to_local() if isinstance(y, DTensor) else y
    own.backward(leaf(*own.shape, dtype=own.dtype, seed=seed).detach())
    found = {"output": y, "input": x.grad} | {n: p.grad for n, p in model.named_parameters()}
    model.zero_grad()
    return found


def assert_alike(ours, theirs, **tolerances):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        found = ours[name]
        if OLDER_TORCH and expected is None and found is not None:
            assert not found.to_local().any(), name  # its `to_local` turns no gradient into zeros
            continue
        assert isinstance(found, DTensor) == isinstance(expected, DTensor), name
        if isinstance(expected, DTensor):
            assert found.shape == expected.shape, name
            found, expected = found.full_tensor(), expected.full_tensor()
        torch.testing.assert_close({name: found}, {name: expected}, **tolerances)


def rows(mesh, *shape, dtype=torch.float64):
    return leaf(*shape, dtype=dtype, seed=mesh.get_rank())


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def whole_of(x):
    return x.to_local() if isinstance(x, DTensor) else x
