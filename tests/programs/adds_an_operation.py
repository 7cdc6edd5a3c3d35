"""The operation that docs/architecture.md adds, and all that the page says it gets for free."""

import torch
from support import data, docs
from torch.utils.flop_counter import FlopCounterMode

import distmm

matmul_relu = docs.run(docs.example("architecture.md", "Adding an operation"))["matmul_relu"]
a, b, bias = inputs = [data.integers(s, torch.float32, s[0]) for s in ((5, 8), (8, 6), (6,))]
expected = (a @ b).relu()

data.assert_same(matmul_relu(a, b), expected)
out = torch.empty(5, 6)
assert matmul_relu(a, b, out=out) is out and torch.equal(out, expected)
assert (matmul_relu(a.numpy(), b.numpy()) == expected.numpy()).all()
with torch.autocast("cpu"):
    data.assert_same(matmul_relu(a, b), expected.bfloat16())
with FlopCounterMode(display=False) as counter:
    matmul_relu(a, b)
assert counter.get_total_flops() == 2 * 5 * 6 * 8
assert distmm.explain(matmul_relu, a, b).kernel.__name__ == "CpuMatmul"
with distmm.init(device="cpu") as group:
    group.prepare(matmul_relu, a, b)

for tensor in inputs:
    tensor.requires_grad_()
gradients = torch.autograd.grad((2 * a @ b + bias).relu().sum(), inputs)
for function in (matmul_relu, torch.compile(matmul_relu, fullgraph=True, backend="aot_eager")):
    result = function(a, b, alpha=2, bias=bias)
    data.assert_same(torch.autograd.grad(result.sum(), inputs), gradients)
print("all hold")
