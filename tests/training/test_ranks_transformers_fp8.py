"""Block-scaled FP8 checkpoints after `distmm.transformers.enable`, against dequantised weights."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from support import data, downloads
from support.machine import DEVICE
from support.models import (
    LAYERS,
    MARKS,
    REDUCE,
    SIZES,
    SLICED,
    checkpoint,
    decoded_by_a_graph,
    load,
    runs,
    stock,
    styled,
    text,
    train,
    with_experts,
)
from support.training import assert_as_accurate_overall
from torch import nn
from transformers import AutoConfig, AutoTokenizer, FineGrainedFP8Config, LlamaConfig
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
        for seed, name in enumerate(x for x in wide if "_proj" in x):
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
    model, steps = load(folder, BF16, tp_plan="auto"), 2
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
def folders(group, tmp_path_factory):
    """A token takes all the experts, so that no rounding changes which."""
    sizes = {"hidden_size": 160, "moe_intermediate_size": 384, "initializer_range": 0.05}
    configs = with_experts(3, 3, **sizes)
    # As in SmolLM2, its shards of attention are 192 wide, and the second starts within a block.
    heads = {"num_attention_heads": 9, "head_dim": 64, "intermediate_size": 384}
    configs["llama"] = LlamaConfig(**SIZES | heads | {"hidden_size": 144})
    return {
        name: quantised(checkpoint(config, tmp_path_factory), tmp_path_factory, twin=True)
        for name, config in configs.items()
    }


# Each model's `DistributedConfig` besides `tp_size`, and the calls of one step.
PLANS = {
    "llama": ("llama", {}, {"matmul": 5 * LAYERS, REDUCE: 2 * LAYERS}),
    "qwen alone": ("qwen", None, {"matmul": 4, "moe": 1}),
    "qwen sliced": ("qwen", {"tp_plan": SLICED}, {"matmul": 3, REDUCE: 1, "moe_all_reduce": 1}),
    "qwen exchanged": (
        "qwen",
        {"ep_size": 3, "ep_implementation": "all_to_all"},
        {"matmul": 3, REDUCE: 1, "moe": 1},
    ),
    "deepseek": ("deepseek", {"ep_size": 3}, {"matmul": 12, REDUCE: 4, "moe_all_reduce": 1}),
}


def planned(folders, case):
    """The model, its twin's folder, and the calls of one step."""
    name, plan, counts = PLANS[case]
    place = {} if plan is None else {"distributed_config": DistributedConfig(tp_size=3, **plan)}
    return load(folders[name][0], BF16, **place), folders[name][1], counts


@pytest.mark.parametrize("case", PLANS)
@torch.no_grad()
def test_a_model_generates(folders, case):
    (model, twin, counts), steps = planned(folders, case), 2
    with distmm.record() as calls:
        output = model.generate(
            text(2, 5), max_new_tokens=steps, output_logits=True, return_dict_in_generate=True
        )
    assert runs(calls) == {key: steps * count for key, count in counts.items()}
    assert_like_the_twin(torch.stack(output.logits, 1), twin, output.sequences[:, :-1])


@pytest.mark.parametrize("case", ["llama", "qwen sliced", "deepseek"])
@torch.no_grad()
def test_a_decode_step_replays_from_a_graph(folders, case):
    (model, twin, counts), tokens = planned(folders, case), text(2, 9)
    logits, found = decoded_by_a_graph(model, tokens, 6)
    assert found == counts
    assert_like_the_twin(logits, twin, tokens)


def assert_like_the_twin(logits, folder, tokens):
    """`logits` are those of the last tokens."""
    twin, steps = stock(folder, torch.float32), logits.shape[1]
    truth = twin(tokens).logits
    for path, layer in twin.named_modules():  # the yardstick rounds its layers' inputs to FP8 too
        if "_proj" in path or path.endswith(".experts"):
            layer.register_forward_pre_hook(lambda _, args: (rounded(args[0]), *args[1:]))
    assert_as_accurate_overall(logits, twin(tokens).logits[:, -steps:], truth[:, -steps:])


def rounded(x):
    scales = x.abs().amax(-1, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


@on_cpu
def test_training_takes_dequantised_weights(folders):
    """In float32, where they give the twin's results. Only what isn't FP8 can learn."""

    def results(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("_proj" not in name)
        return train(model, 2)

    (folder, twin), config = folders["qwen"], DistributedConfig(tp_size=3, ep_size=3)
    with distmm.record() as calls:
        found = results(load(folder, torch.float32, distributed_config=config))
    layers = ["q_proj", "k_proj", "v_proj", "o_proj", "experts"]
    reported = [(x.name.rpartition(".")[2], x.fallback, x.runs) for x in calls]
    assert reported == [(layer, NO_GRADIENTS, 2) for layer in layers]
    torch.testing.assert_close(found, results(stock(twin, torch.float32)), rtol=1e-4, atol=1e-4)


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
    """In whole blocks, since transformers dequantises no others correctly."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = with_experts(2, 2, hidden_size=128, moe_intermediate_size=128, **heads)["qwen"]
    folder, twin = quantised(checkpoint(config, tmp_path_factory), tmp_path_factory, twin=True)
    found, expected = load(folder, torch.float32, **options), stock(twin, torch.float32)
    data.assert_same(found.state_dict(), expected.state_dict())


def fp8_linear(k, n):
    """Also its weight in float32. Neighbouring blocks have different scales."""
    layer = FP8Linear(k, n, (128, 128), has_bias=True).to(DEVICE)
    layer._hf_quantized_needs_local_tp = True  # as the loader leaves it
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
def test_a_shard_within_a_block_has_gradients(mesh, style):
    layer, weight = fp8_linear(288, 288)
    x, arriving = sevens(4, 288), sevens(4, 288).flip(1)
    truth = nn.functional.linear(x, weight, layer.bias.detach())
    styled(layer.requires_grad_(False), ALL_PARALLEL_STYLES[style], mesh)
    with distmm.record() as calls:
        y = layer(x.requires_grad_())
    y.backward(arriving)
    assert [(entry.fallback, entry.runs) for entry in calls] == [(NO_GRADIENTS, 1)]
    assert error(y, truth) < 2**-7 and error(x.grad, arriving @ weight) < 2**-7


def test_packed_shards_within_a_block_are_a_warning(mesh, monkeypatch):
    """transformers' kernel, which would follow the warning, is left out."""
    layer, _ = fp8_linear(128, 2 * 3 * 64)
    styled(layer, ALL_PARALLEL_STYLES["packed_colwise"], mesh)
    monkeypatch.setattr(FP8Linear, "forward", lambda _, x: x)
    with torch.no_grad(), pytest.warns(RuntimeWarning, match="scales wrongly"):
        layer(sevens(2, 128).to(BF16))
