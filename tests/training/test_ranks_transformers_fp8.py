"""Block-scaled FP8 checkpoints after `distmm.transformers.enable`, against dequantised weights."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from support import data, downloads
from support.machine import DEVICE
from support.models import (
    MARKS,
    REDUCE,
    SIZES,
    SLICED,
    adapted,
    checkpoint,
    load,
    runs,
    stock,
    styled,
    text,
    train,
)
from torch import nn
from transformers import AutoConfig, AutoTokenizer, FineGrainedFP8Config, Qwen3MoeConfig
from transformers.distributed import DistributedConfig
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.utils import cached_file

import distmm

pytestmark = MARKS

BF16 = torch.bfloat16
NO_GRADIENTS = "the call needs gradients, and distmm has none for FP8"
on_cpu = pytest.mark.skipif(DEVICE == "cuda", reason="transformers would download its FP8 kernels")


def dequantised(q, scales):
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return q.float() * each[: q.shape[0], : q.shape[1]]


def error(result, truth):
    assert result.shape == truth.shape
    return ((result.float() - truth).norm() / truth.norm()).item()


def quantised(source, tmp_path_factory, twin=False):
    """The folders of that model in FP8, as published, and of a `twin` with the same values."""
    folders = [None, None]
    if dist.get_rank() == 0:
        folders = [tmp_path_factory.mktemp(name) for name in ("fp8", "twin")]
        config, narrow = (
            AutoConfig.from_pretrained(source),
            load_file(cached_file(source, "model.safetensors")),
        )
        wide = dict(narrow)
        for seed, name in enumerate(x for x in wide if x.endswith("_proj.weight")):
            narrow[name], scales = distmm.quantize(wide[name], (128, 128))
            if twin:  # a random model's scales are all alike, so a wrong one wouldn't show
                scales *= 2.0 ** data.integers(scales.shape, torch.float32, seed).clamp(-1, 1)
                wide[name] = dequantised(narrow[name], scales)
            narrow[f"{name}_scale_inv"] = scales
        if twin:
            config.save_pretrained(folders[1]), save_file(wide, folders[1] / "model.safetensors")
        config.quantization_config = FineGrainedFP8Config()
        config.save_pretrained(folders[0]), save_file(narrow, folders[0] / "model.safetensors")
    dist.broadcast_object_list(folders, device=torch.device("cpu"))
    return folders


@pytest.mark.pretrained
def test_smollm_in_fp8(group, tmp_path_factory):
    """Its shards of attention are 192 wide, so the second rank's start within a block."""
    name, _ = downloads.smollm()
    folder, _ = quantised(name, tmp_path_factory)
    model, steps = load(folder, BF16, tp_plan="auto"), 3
    prompt = AutoTokenizer.from_pretrained(name)("One, two, three, four", return_tensors="pt")
    options = {"max_new_tokens": steps, "output_logits": True, "return_dict_in_generate": True}
    with distmm.record() as calls:
        output = model.generate(**prompt.to(DEVICE), **options)
    assert runs(calls) == {REDUCE: steps * 2 * 30, "matmul": steps * 5 * 30}
    if group.rank == 0:
        with torch.no_grad():
            truth = load(name, torch.float32)(output.sequences[:, :-1]).logits[:, -steps:]
        assert output.sequences[:, -steps:].tolist() == truth.argmax(-1).tolist()
        assert (torch.stack(output.logits, 1).softmax(-1) - truth.softmax(-1)).abs().max() < 0.1


@pytest.fixture(scope="module")
def qwen(group, tmp_path_factory):
    """A token takes all the experts, so that no rounding changes which."""
    sizes = SIZES | {"hidden_size": 160, "head_dim": 32, "num_hidden_layers": 1}
    config = Qwen3MoeConfig(
        **sizes,
        num_experts=3,
        num_experts_per_tok=3,
        moe_intermediate_size=384,
        initializer_range=0.05,
    )
    return quantised(checkpoint(config, tmp_path_factory), tmp_path_factory, twin=True)


@pytest.mark.parametrize(
    ("plan", "counts"),
    [
        (None, {"matmul": 4, "moe": 1}),
        ({"ep_size": 3}, {"matmul": 3, REDUCE: 1, "moe_all_reduce": 1}),
        ({"tp_plan": SLICED}, {"matmul": 3, REDUCE: 1, "moe_all_reduce": 1}),
        ({"ep_size": 3, "ep_implementation": "all_to_all"}, {"matmul": 3, REDUCE: 1, "moe": 1}),
    ],
)
@torch.no_grad()
def test_a_model_with_experts_generates(qwen, plan, counts):
    place = {"distributed_config": DistributedConfig(tp_size=3, **plan)} if plan else {}
    model, steps = load(qwen[0], BF16, **place), 2
    with distmm.record() as calls:
        output = model.generate(
            text(2, 5), max_new_tokens=steps, output_logits=True, return_dict_in_generate=True
        )
    assert runs(calls) == {name: steps * count for name, count in counts.items()}
    truth = stock(qwen[1], torch.float32)(output.sequences[:, :-1]).logits[:, -steps:]
    assert error(torch.stack(output.logits, 1), truth) < 0.12  # each rounding to FP8 is 3% or so


@on_cpu
def test_a_lora_adapter_trains_on_transformers_path(qwen):
    """In float32, where dequantised weights give the twin's results."""
    config = DistributedConfig(tp_size=3, ep_size=3)
    model = adapted(load(qwen[0], torch.float32, distributed_config=config), ["q_proj", "o_proj"])
    with distmm.record() as calls:
        results = train(model, 2)
    reasons = {entry.name.rpartition(".")[2]: entry.fallback for entry in calls}
    assert reasons["experts"] == reasons["o_proj"] == NO_GRADIENTS
    assert "bfloat16 or float16" in reasons["k_proj"]
    assert all(entry.runs == 2 for entry in calls if entry.fallback)
    expected = train(adapted(stock(qwen[1], torch.float32), ["q_proj", "o_proj"]), 2)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


@on_cpu
@pytest.mark.parametrize(
    "options",
    [
        {"experts_implementation": "eager"},
        {"quantization_config": FineGrainedFP8Config(dequantize=True)},
    ],
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers dequantises only with no GPU")
def test_a_model_is_still_dequantised_where_it_must_be(group, tmp_path_factory, options):
    sizes = SIZES | {"hidden_size": 128, "num_hidden_layers": 1}
    config = Qwen3MoeConfig(
        **sizes, num_experts=2, num_experts_per_tok=2, moe_intermediate_size=128
    )
    folder, twin = quantised(checkpoint(config, tmp_path_factory), tmp_path_factory, twin=True)
    found, expected = load(folder, torch.float32, **options), stock(twin, torch.float32)
    data.assert_same(found.state_dict(), expected.state_dict())


def fp8_linear(k, n):
    """Also its weight in float32. Neighbouring blocks have different scales."""
    layer = FP8Linear(k, n, (128, 128), has_bias=True).to(DEVICE)
    scales = layer.weight_scale_inv.detach()
    scales.copy_(torch.arange(1, scales.numel() + 1).view_as(scales))
    layer.weight.detach().copy_(data.integers((n, k), torch.float32, 0))
    layer.bias.detach().copy_(data.integers((n,), torch.float32, 1) * 128)
    return layer, dequantised(layer.weight.detach(), scales)


def sevens(*shape):
    """Any block of these is quantised exactly."""
    return (7 * data.integers(shape, torch.float32, 2).sign()).to(DEVICE)


@pytest.mark.parametrize("style", ["colwise_gather_output", "rowwise_split_input"])
@pytest.mark.parametrize("length", [384, 576, 288, 700, 48])
@torch.no_grad()
def test_a_shard_has_the_scales_of_its_blocks(mesh, style, length):
    """The shards are whole blocks, start within one, straddle two, are uneven, or share one."""
    layer, weight = fp8_linear(*((144, length) if style.startswith("col") else (length, 144)))
    x = sevens(2, 3, layer.in_features)
    truth = nn.functional.linear(x, weight, layer.bias)
    styled(layer, ALL_PARALLEL_STYLES[style], mesh)
    with distmm.record() as calls:
        y = layer(x.to(BF16))
    assert runs(calls) == {"matmul" if style.startswith("col") else REDUCE: 1}
    assert error(y, truth) < 2**-7


@pytest.mark.parametrize("style", ["colwise_gather_output", "rowwise_split_input"])
def test_a_shard_within_a_block_has_gradients_and_compiles(mesh, style):
    layer, weight = fp8_linear(288, 288)
    x, arriving = sevens(4, 288), sevens(4, 288).flip(1)
    truth = nn.functional.linear(x, weight, layer.bias.detach())
    styled(layer.requires_grad_(False), ALL_PARALLEL_STYLES[style], mesh)
    with distmm.record() as calls:
        y = layer(x.requires_grad_())
    y.backward(arriving)
    assert [(entry.fallback, entry.runs) for entry in calls] == [(NO_GRADIENTS, 1)]
    assert error(y, truth) < 2**-7 and error(x.grad, arriving @ weight) < 2**-7
    with torch.no_grad():
        y = torch.compile(lambda x: layer(x), fullgraph=True, backend="eager")(x.to(BF16))
    assert error(y, truth) < 2**-7
