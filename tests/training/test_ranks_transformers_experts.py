"""transformers' experts after `distmm.transformers.enable`, against its own in one process."""

import copy
from functools import cache

import pytest
import torch
from support import data
from support.machine import DEVICE
from support.models import (
    DTYPE,
    MARKS,
    REDUCE,
    SLICED,
    adapted,
    assert_like_one_process,
    checkpoint,
    decoded_by_a_graph,
    load,
    runs,
    stock,
    text,
    train,
    whole,
    with_experts,
)
from support.training import with_gradients
from torch import nn
from transformers.activations import ACT2FN
from transformers.distributed import DistributedConfig
from transformers.distributed.expert_parallel import AllReduceEP, EPImplementationInterface
from transformers.integrations.moe import use_experts_implementation

import distmm

pytestmark = MARKS

EXPERTS = 6
# In 16 bits a rounding could change a token's experts, so there it takes them all.
CONFIGS = with_experts(EXPERTS, EXPERTS if DEVICE == "cuda" else 2, moe_intermediate_size=48)
PLANS = {  # the operation, and what the `DistributedConfig` says besides `tp_size`
    "whole": ("moe", {}),
    "shared": ("moe_all_reduce", {"ep_size": 3}),
    "sliced": ("moe_all_reduce", {"tp_plan": SLICED}),
    "exchanged": ("moe", {"ep_size": 3, "ep_implementation": "all_to_all"}),
}


@pytest.fixture(scope="module")
def folders(group, tmp_path_factory):
    return {name: checkpoint(config, tmp_path_factory) for name, config in CONFIGS.items()}


def parallel(folder, plan, **options):
    config = DistributedConfig(tp_size=3, **PLANS[plan][1])
    return load(folder, distributed_config=config, **options)


@cache
def trained_alone(folder, dtype):
    return train(stock(folder, dtype), steps=2)


@pytest.mark.parametrize(
    ("name", "plan"),
    [*[("qwen", plan) for plan in PLANS], ("deepseek", "shared"), ("deepseek", "exchanged")],
)
def test_generate_and_train(folders, name, plan):
    """A decode step has 2 tokens, so that one rank has none to exchange."""
    folder, operation, steps = folders[name], PLANS[plan][0], 3
    model = parallel(folder, plan)
    with distmm.record() as calls:
        output = model.generate(
            text(2, 5), max_new_tokens=steps, output_logits=True, return_dict_in_generate=True
        )
        results = [torch.stack(output.logits, 1), *train(model, steps=2)]
    counts = runs(calls)
    assert counts.keys() == {REDUCE, "matmul", operation, f"{operation}_backward"}
    assert counts[operation] == steps + 2

    def alone(dtype):
        logits = stock(folder, dtype)(output.sequences[:, :-1]).logits[:, -steps:]
        return [logits, *trained_alone(folder, dtype)]

    assert_like_one_process(results, alone)


@pytest.mark.parametrize(
    ("name", "plan", "sums"),
    [("qwen", "whole", 1), ("qwen", "shared", 1), ("qwen", "sliced", 1), ("deepseek", "shared", 4)],
)
@torch.no_grad()
def test_a_decode_step_replays_from_a_graph(folders, name, plan, sums):
    folder, tokens, start = folders[name], text(2, 9), 6
    logits, counts = decoded_by_a_graph(parallel(folder, plan), tokens, start)
    assert counts == {REDUCE: sums, PLANS[plan][0]: 1}
    assert_like_one_process(
        [logits], lambda dtype: [stock(folder, dtype)(tokens).logits[:, start:]]
    )


def test_ranks_with_batches_of_different_sizes(folders, group):
    model = load(folders["qwen"], distributed_config=DistributedConfig(fsdp_size=3, ep_size=3))
    batches = [text(2, length) for length in (3, 7, 2)]

    def results(model, own):
        outputs = [model(tokens, labels=tokens) for tokens in own]
        torch.stack([output.loss for output in outputs]).mean().backward()
        gradients = torch.cat([whole(x.grad).flatten() for x in model.parameters()])
        return [outputs[group.rank % len(own)].logits, gradients]

    with distmm.record() as calls:
        found = results(model, [batches[group.rank]])
    assert runs(calls) == {"moe": 1, "moe_backward": 1}
    assert_like_one_process(found, lambda dtype: results(stock(folders["qwen"], dtype), batches))


def test_a_lora_adapter_trains_through_the_experts(folders):
    with distmm.record() as calls:
        results = train(adapted(parallel(folders["qwen"], "shared"), ["q_proj", "o_proj"]), 2)
    assert runs(calls)["moe_all_reduce_backward"] == 2
    assert_like_one_process(
        results,
        lambda dtype: train(adapted(stock(folders["qwen"], dtype), ["q_proj", "o_proj"]), 2),
    )


def routed(tokens, hidden, dtype):
    """Tokens, and two experts and weights for each."""
    x, weights = (
        data.normal((tokens, hidden), torch.bfloat16, 0),
        data.normal((tokens, 2), torch.bfloat16, 1),
    )
    ids = data.normal((tokens, EXPERTS), torch.float32, 2).topk(2).indices
    return x.to(DEVICE, dtype), ids.to(DEVICE), weights.to(DEVICE, dtype)


@torch.no_grad()
def test_a_layer_needs_no_value_on_the_host(folders, group):
    """It compiles as one graph, and on a GPU a captured call replays with other routing."""
    layer, (x, ids, weights) = experts_of(parallel(folders["qwen"], "shared")), routed(4, 96, DTYPE)
    compiled = torch.compile(lambda *inputs: layer(*inputs), fullgraph=True, backend="eager")
    y, others = compiled(x, ids, weights), (ids + 1) % EXPERTS
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            y = layer(x, ids, weights)
        ids.copy_(others), graph.replay(), group.synchronize()
    assert_like_one_process(
        [y],
        lambda dtype: [
            experts_of(stock(folders["qwen"], dtype))(x.to(dtype), ids, weights.to(dtype))
        ],
    )


def experts_of(model):
    return model.model.layers[-1].mlp.experts


class Masking(AllReduceEP):
    """A program's own way to reach the experts."""


@pytest.mark.parametrize(
    ("plan", "options", "reason", "others"),
    [
        ({"ep_size": 3}, {"experts_implementation": "eager"}, "is 'eager'", {}),
        ({"tp_plan": SLICED}, {"hidden_act": "tanh"}, "activation Tanh", {}),
        ({"ep_size": 3, "ep_implementation": "masking"}, {}, "Masking", {"moe": 1}),
    ],
)
@torch.no_grad()
def test_parallel_experts_that_fall_back(folders, monkeypatch, plan, options, reason, others):
    distmm.transformers.disable()
    monkeypatch.setitem(EPImplementationInterface._global_mapping, "masking", Masking)
    distmm.transformers.enable()
    model = load(
        folders["qwen"], distributed_config=DistributedConfig(tp_size=3, **plan), **options
    )
    with distmm.record() as calls:
        y = experts_of(model)(*routed(5, 96, DTYPE))
    distmm.transformers.disable()
    assert runs(calls) == {"Qwen3MoeForCausalLM.model.layers.0.mlp.experts": 1, **others}
    assert reason in next(iter(calls)).fallback

    def alone(dtype):
        model = load(folders["qwen"], dtype, **options | {"experts_implementation": "eager"})
        return [experts_of(model.to(DEVICE))(*routed(5, 96, dtype))]

    assert_like_one_process([y], alone)


def experts(activation="silu", members=None, **flags):
    """A layer with those of transformers' flags, as a model would declare it."""

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, ACT2FN[activation]
            first = ("gate_up_proj", 32) if flags.get("has_gate", True) else ("up_proj", 16)
            for seed, (name, n, k) in enumerate([(*first, 24), ("down_proj", 24, 16)]):
                shape = (k, n) if flags.get("is_transposed") else (n, k)
                for suffix, each in [("", shape), ("_bias", (n,))][: 1 + flags.get("has_bias", 0)]:
                    values = data.normal((EXPERTS, *each), torch.bfloat16, seed) / 4
                    self.register_parameter(name + suffix, nn.Parameter(values))

    config = copy.copy(CONFIGS["qwen"])
    config._experts_implementation = "batched_mm"
    return use_experts_implementation(type("Experts", (Experts,), members or {}), **flags)(config)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"is_transposed": True, "has_bias": True}, None),
        ({"activation": "gelu"}, None),
        ({"activation": "gelu_pytorch_tanh"}, None),
        ({"activation": "relu", "has_gate": False, "has_bias": True}, None),
        ({"activation": "relu"}, "activation ReLU"),
        ({"is_concatenated": False}, "interleaved"),
        ({"members": {"_apply_gate": lambda _, x: x[:, :16]}}, "gate function of its own"),
        (
            {
                "has_post_expert_norm": True,
                "members": {"_apply_post_expert_norm": lambda _, y, ids: -y},
            },
            "normalises",
        ),
    ],
)
def test_each_layout_on_one_device(form, reason):
    def results(dtype):
        layer, (x, ids, weights) = experts(**form).to(DEVICE, dtype), routed(9, 24, dtype)
        inputs = [x.requires_grad_(), weights.requires_grad_(), *layer.parameters()]
        return with_gradients(lambda *_: layer(x, ids, weights), inputs)

    with distmm.record() as calls:
        found = results(DTYPE)
    assert runs(calls) == ({"Experts": 1} if reason else {"moe": 1, "moe_backward": 1})
    assert not reason or reason in next(iter(calls)).fallback
    distmm.transformers.disable()
    assert_like_one_process(found, results)
