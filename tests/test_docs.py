"""The documentation's examples that need one process, its links, and that no block goes untested.

test_docs_commands.py has the shell commands. The examples for several ranks are in
ranks/test_ranks_docs.py and training/test_ranks_guide.py, and those in C++ in simulator/.
"""

import ast
import inspect
import re
import sys
from contextlib import nullcontext
from importlib.metadata import EntryPoint

import pytest
import torch
from support import data, docs, shell
from support.launching import PROGRAMS, ROOT, run

import distmm

BF16 = torch.bfloat16


def test_every_block_has_a_test():
    """Commands are checked as they come. Any other block needs a call of `docs.example`."""
    taken = set()
    for path in (ROOT / "tests").rglob("*.py"):
        if "docs.example(" in (source := path.read_text()):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "docs.example":
                    options = {x.arg: ast.literal_eval(x.value) for x in node.keywords}
                    taken.add(docs.find(*map(ast.literal_eval, node.args), **options))
    diagrams = {block for block in docs.blocks() if not block.language and "─" in block.text}
    untested = set(docs.blocks()) - taken - diagrams - set(shell.blocks())
    assert not untested, f"no test takes the blocks at {sorted(map(str, untested))}"


def anchor_of(heading):
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", docs.PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_named_files_exist(page):
    text, missing = page.read_text(), []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in map(anchor_of, docs.headings(target))):
            missing.append(f"{path}#{anchor}")
    for path in re.findall(r"(?<![\w/.])(?<!# )(?:\w+/)+\w+\.(?:py|cuh|sh|txt)\b", text):
        if not any((ROOT / folder / path).exists() for folder in ("", "distmm", "csrc")):
            missing.append(path)
    assert not missing


def test_a_gated_activation(device):
    x, gate, up = (data.integers((24, 16), BF16, seed).to(device) for seed in range(3))
    source = docs.example("interface.md", "Activations")
    found = docs.run(source, distmm=distmm, x=x, gate=gate, up=up)
    exact = torch.nn.functional.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T)
    assert (found["hidden"] - exact).norm() < 2**-7 * exact.norm()


def test_accumulating(device):
    x, gradient = (data.integers((40, cols), BF16, cols).to(device) for cols in (16, 24))
    total = torch.full((24, 16), 2**-10, device=device)  # which bfloat16 would lose
    given = {"x": x, "output_gradient": gradient, "weight_gradient": total}
    docs.run(docs.example("interface.md", "Accumulating"), **given, distmm=distmm)
    data.assert_same(total, (gradient.double().T @ x.double() + 2**-10).float())


def test_the_signature_of_init():
    shown = docs.example("interface.md", "Groups").replace("distmm.", "def ").rstrip() + ": ..."
    actual = inspect.signature(distmm.init).parameters.values()
    assert list(inspect.signature(docs.run(shown)["init"]).parameters.values()) == [
        parameter.replace(annotation=parameter.empty) for parameter in actual
    ]


@pytest.mark.gpu
def test_several_ranks_on_one_gpu(device):
    a, b = (data.integers(s, BF16, s[1]).to(device) for s in ((4, 10, 64), (4, 64, 32)))
    a, b = list(a), list(b)
    torch.cuda.synchronize()
    source = docs.example("interface.md", "Several ranks on one GPU")
    found = docs.run(source, torch=torch, distmm=distmm, a=a, b=b)
    data.assert_same(torch.cat(found["shards"]), data.promised_sum(list(zip(a, b, strict=True))))
    for group in found["groups"]:
        group.close()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_graph_for_each_batch_size(device, monkeypatch):
    """A CPU has no graphs, so there each call runs at once, on zeros."""
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
        monkeypatch.setattr(torch.cuda, "graph", nullcontext)
    weight = data.integers((1024, 64), BF16, 0).to(device)
    source = docs.example("inference.md", "Inference with CUDA graphs")
    with distmm.init(device=device) as group:
        found = docs.run(source, torch=torch, distmm=distmm, group=group, weight=weight)
        x = found["x"]
        if device == "cuda":
            x.copy_(data.integers(x.shape, BF16, 1))
            for graph in found["graphs"].values():
                graph.replay()
        group.synchronize()
        assert list(found["results"]) == [2**i for i in range(10)]
        for m, result in found["results"].items():
            data.assert_same(result, data.promised_product(x[:m], weight.T))


def test_a_kernel_class(registry, capsys):
    source = docs.example("kernels.md", "Kernels and the registry")
    docs.run(source)
    printed = re.findall(r"kernel: \w+", capsys.readouterr().out)
    assert printed == re.findall(r"# (kernel: \w+)", source) != []
    a, b, bias = (data.integers(s, torch.float32, 0) for s in ((1, 8), (8, 4), (4,)))
    with distmm.record() as calls:
        data.assert_same(distmm.matmul(a, b, alpha=2, bias=bias), 2 * a @ b + bias)
    assert [entry.kernel.__name__ for entry in calls] == ["Gemv"]


def entry_point(toml):
    form = r'\[project\.entry-points\."(.+)"\]\n(\w+) = "(.+)"\n'
    group, name, value = re.fullmatch(form, toml).groups()
    return EntryPoint(name, value, group)


def test_a_package_of_kernels(registry, tmp_path, monkeypatch):
    point = entry_point(docs.example("kernels.md", "From another package", "toml"))
    for name, text in {
        "gemv-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: gemv\nVersion: 1\n",
        "gemv-1.dist-info/entry_points.txt": f"[{point.group}]\n{point.name} = {point.value}\n",
        "my_package/kernels.py": docs.example("kernels.md", "Kernels and the registry"),
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_plugins_started", False)
    assert distmm.select("matmul", distmm.Device("cpu")).__name__ == "Gemv"


def test_the_plugin_for_vllm():
    point = entry_point(docs.example("adoption.md", "torchtitan and vLLM", "toml"))
    assert point.load() is distmm.symm_mem.install


def test_adding_an_operation():
    """In a process of its own, since an operator can't be taken back."""
    assert "all hold" in run([sys.executable, PROGRAMS / "adds_an_operation.py"])[1]
