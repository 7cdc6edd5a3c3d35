"""Stock transformers and peft after `distmm.transformers.enable`, against one process."""

import sys

import pytest
import torch
import torch.distributed as dist
from support import data, docs, downloads
from support.machine import DEVICE
from support.models import (
    DTYPE,
    LAYERS,
    MARKS,
    REDUCE,
    SIZES,
    adapted,
    assert_like_one_process,
    checkpoint,
    decoded_by_a_graph,
    load,
    runs,
    styled,
    text,
    train,
    whole,
)
from support.styles import Doubled
from torch import nn
from torch.distributed.tensor import Shard
from transformers import LlamaConfig
from transformers.distributed import DistributedConfig
from transformers.distributed.expert_parallel import EPImplementationInterface
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES, RowwiseParallel
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

import distmm

pytestmark = MARKS


@pytest.fixture(scope="module")
def llama(group, tmp_path_factory):
    return checkpoint(LlamaConfig(**SIZES, mlp_bias=True), tmp_path_factory)


@pytest.mark.pretrained
def test_the_example_in_the_docs_gives_the_tokens_of_one_process(group):
    """In float32, so that no rounding decides between two tokens."""
    name, _ = downloads.smollm()
    source = docs.example("adoption.md", "Hugging Face transformers").replace(
        downloads.SMOLLM, name
    )
    found = docs.run(source.replace('tp_plan="auto"', 'tp_plan="auto", dtype="float32"'))
    assert {entry.name for entry in found["calls"]} == {REDUCE}
    assert sum(entry.runs for entry in found["calls"]) == 8 * 2 * 30  # tokens, then layers
    if group.rank == 0:
        expected = load(name, torch.float32).generate(**found["prompt"], max_new_tokens=8)
        assert found["tokens"].tolist() == expected.tolist()


def test_generate(llama):
    prompt, steps = text(2, 5), 4
    with distmm.record() as calls:
        output = load(llama, tp_plan="auto").generate(
            prompt, max_new_tokens=steps, output_logits=True, return_dict_in_generate=True
        )
    assert runs(calls) == {REDUCE: steps * 2 * LAYERS}
    assert_like_one_process(
        [torch.stack(output.logits, 1)],
        lambda dtype: [load(llama, dtype)(output.sequences[:, :-1]).logits[:, -steps:]],
    )


def test_training(llama):
    model = load(llama, distributed_config=DistributedConfig(tp_size=dist.get_world_size()))
    with distmm.record() as calls:
        results = train(model)
    assert runs(calls) == {REDUCE: 3 * 2 * LAYERS, "matmul": 3 * 2 * LAYERS}
    assert_like_one_process(results, lambda dtype: train(load(llama, dtype)))


def test_a_lora_adapter_trains_with_no_plan_of_its_own(llama):
    with distmm.record() as calls:
        results = train(adapted(load(llama, tp_plan="auto")))
    counts = runs(calls)
    assert counts.keys() == {REDUCE, "matmul"} and counts[REDUCE] == 3 * 4 * LAYERS
    assert_like_one_process(results, lambda dtype: train(adapted(load(llama, dtype))))


@torch.no_grad()
def test_a_decode_step_replays_from_a_graph(llama):
    tokens, start = text(2, 12), 6
    logits, counts = decoded_by_a_graph(load(llama, tp_plan="auto"), tokens, start)
    assert counts == {REDUCE: 2 * LAYERS}
    assert_like_one_process([logits], lambda dtype: [load(llama, dtype)(tokens).logits[:, start:]])


def linear(kind=nn.Linear):
    """Its 8 features are split 3, 3 and 2."""
    layer = kind(8, 5, device=DEVICE, dtype=torch.bfloat16)
    for seed, parameter in enumerate(layer.parameters()):
        parameter.detach().copy_(data.integers(parameter.shape, torch.float32, seed))
    return layer


@pytest.mark.parametrize("style", ["rowwise", "rowwise_split_input", "rowwise_rep"])
def test_each_row_style_with_uneven_shards(mesh, style):
    def results(layer, share):
        x = data.integers((2, 4, 8), torch.bfloat16, 0).to(DEVICE).requires_grad_()
        y = layer(input=share(x))
        y.sum().backward()
        return y, share(x.grad), whole(layer.weight.grad), whole(layer.bias.grad)

    def own(x):
        return x.chunk(mesh.size(), -1)[mesh.get_rank()] if style == "rowwise" else x

    y, of_x, *others = results(linear(), lambda x: x)
    with distmm.record() as calls:
        found = results(styled(linear(), ALL_PARALLEL_STYLES[style], mesh), own)
    data.assert_same(found, (y, own(of_x), *others))
    assert runs(calls) == {REDUCE: 1, "matmul": 1}


def test_a_layer_compiles(mesh):
    layer = styled(linear(), ALL_PARALLEL_STYLES["rowwise_split_input"], mesh)
    x = data.integers((4, 8), torch.bfloat16, 0).to(DEVICE)
    with torch.no_grad(), distmm.record() as calls:
        y = torch.compile(lambda x: layer(x), fullgraph=True, backend="eager")(x)
    data.assert_same(y, linear()(x))
    assert runs(calls) == {REDUCE: 1}


def fp8_linear(*sizes, **place):
    """With weights that aren't quantised yet it runs on any device."""
    layer = FP8Linear(*sizes)
    layer.weight, layer.weight_scale_inv = nn.Parameter(torch.empty(5, 8, **place)), None
    return layer


@pytest.mark.parametrize(
    ("kind", "name", "shape", "reason"),
    [
        (Doubled, "rowwise_split_input", (4, 8), "a Doubled with a forward of its own"),
        (fp8_linear, "rowwise_split_input", (4, 8), "FP8"),
        (nn.Linear, "rowwise_split_input", (8,), "2 dimensions"),
        (nn.Linear, "scattering", (6, 8), "on every rank"),
    ],
)
@torch.no_grad()
def test_what_distmm_cant_take_keeps_its_path(mesh, monkeypatch, kind, name, shape, reason):
    distmm.transformers.disable()
    layouts = {"input_layouts": ALL_PARALLEL_STYLES["rowwise_rep"].input_layouts}
    scattering = RowwiseParallel(**layouts, output_layouts=Shard(0))
    monkeypatch.setitem(ALL_PARALLEL_STYLES._global_mapping, "scattering", scattering)
    x = data.integers(shape, torch.bfloat16, 0).to(DEVICE)
    expected = styled(linear(kind), ALL_PARALLEL_STYLES[name], mesh)(x)
    distmm.transformers.enable()
    with distmm.record() as calls:
        data.assert_same(styled(linear(kind), ALL_PARALLEL_STYLES[name], mesh)(x), expected)
    distmm.transformers.disable()
    (entry,) = calls
    assert reason in entry.fallback and (entry.kernel, entry.runs) == (None, 1)


@torch.no_grad()
def test_a_strict_group_names_the_layer_that_falls_back(llama, mesh):
    layer = load(llama, tp_plan="auto").model.layers[1].mlp.down_proj
    warning = pytest.warns(RuntimeWarning, match=r"LlamaForCausalLM.model.layers.1.mlp.down_proj f")
    with distmm.init(layer.weight.device_mesh, strict=True), warning:
        layer(torch.ones(192 // mesh.size(), dtype=DTYPE, device=DEVICE))


def test_disable_puts_back_what_was_there(llama):
    distmm.transformers.disable()
    registries = (
        ALL_PARALLEL_STYLES,
        ALL_EXPERTS_FUNCTIONS,
        EPImplementationInterface(),
        AUTO_QUANTIZER_MAPPING,
    )
    before = list(map(dict, registries))
    distmm.transformers.enable(), distmm.transformers.enable()
    distmm.transformers.disable()
    assert list(map(dict, registries)) == before
    with torch.no_grad(), distmm.record() as calls:
        load(llama, tp_plan="auto")(text(1, 3))
    assert not calls


@pytest.mark.parametrize("fault", ["this is 5.17.0", "isn't installed", "ALL_EXPERTS_FUNCTIONS"])
def test_a_transformers_that_cant_serve_is_an_error(monkeypatch, fault):
    distmm.transformers.disable()
    before = dict(ALL_PARALLEL_STYLES)
    if fault == "this is 5.17.0":
        monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.17.0")
    elif fault == "isn't installed":
        monkeypatch.setitem(sys.modules, "transformers", None)
    else:
        monkeypatch.delattr(sys.modules["transformers.integrations.moe"], fault)
    with pytest.raises(ImportError, match=f"transformers 5.27 or later, but .*{fault}"):
        distmm.transformers.enable()
    assert dict(ALL_PARALLEL_STYLES) == before
