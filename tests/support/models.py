"""What the tests of `distmm.transformers` share."""

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from transformers import AutoModelForCausalLM, DeepseekV3Config, Qwen3MoeConfig, StaticCache

import distmm
from support import data
from support.machine import DEVICE
from support.training import assert_as_accurate_overall, is_fused, runs_by_name

REDUCE, LAYERS, VOCABULARY = "matmul_all_reduce", 2, 96
# The fused kernel needs 16 bits. On a CPU, 32 show smaller errors.
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "eos_token_id": None,
}

SLICED = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}
MARKS = [
    pytest.mark.filterwarnings("ignore:Passing `tp_plan` directly"),
    pytest.mark.usefixtures("transformers_enabled"),
]


def with_experts(experts, top_k, **sizes):
    """The configurations of two models that each have one layer of experts."""
    sizes = SIZES | sizes | {"num_experts_per_tok": top_k}
    ranks = dict.fromkeys(["q_lora_rank", "kv_lora_rank"], 32)
    heads = dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16)
    return {
        "qwen": Qwen3MoeConfig(
            **sizes | {"num_hidden_layers": 1, "head_dim": 32}, num_experts=experts
        ),
        "deepseek": DeepseekV3Config(
            **sizes | ranks | heads | {"num_key_value_heads": 6},
            n_routed_experts=experts,
            n_group=1,
            topk_group=1,
            first_k_dense_replace=1,
        ),
    }


def checkpoint(config, tmp_path_factory):
    """A folder that rank 0 saves a random model in, with values that 16 bits can hold."""
    folder = [None]
    if dist.get_rank() == 0:
        torch.manual_seed(0)
        model, folder[0] = (
            AutoModelForCausalLM.from_config(config),
            tmp_path_factory.mktemp("model"),
        )
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                nn.init.normal_(parameter, std=0.02)
        model.bfloat16().save_pretrained(folder[0])
    dist.broadcast_object_list(folder, device=torch.device("cpu"))
    return folder[0]


def load(folder, dtype=DTYPE, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
    return model if options else model.to(DEVICE)


def text(*shape):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def whole(x):
    if not isinstance(x, DTensor):
        return x
    layout, mesh = x.placements[0], x.device_mesh
    if mesh.ndim > 1 or (packed := getattr(layout, "split_factor", 1)) == 1:
        return x.full_tensor()
    # Each rank has a slice of the gate and one of the rest, which torch 2.11 can't join.
    parts = [part.contiguous() for part in x.to_local().chunk(packed, layout.dim)]
    joined = [DTensor.from_local(part, mesh, [Shard(layout.dim)]).full_tensor() for part in parts]
    return torch.cat(joined, layout.dim)


def runs(calls):
    assert all(not entry.kernel or is_fused(entry) for entry in calls), calls
    return runs_by_name(calls)


@torch.no_grad()
def decoded_by_a_graph(model, tokens, start):
    """The logits from position `start` on, and how often one step runs each operation.

    A CPU has no graphs, and takes the same steps one by one.
    """
    length, places = tokens.shape[1], torch.arange(tokens.shape[1], device=DEVICE)
    cache = StaticCache(config=model.config, max_cache_len=length)

    def decode(new, positions):
        """Between the embedding and the head, whose collectives are torch's."""
        mask = (places <= positions[:, None])[None, None]
        return model.model(None, mask, positions[None], cache, new).last_hidden_state

    embedded = model.model.embed_tokens(tokens)
    decode(embedded[:, : start - 1], places[: start - 1])
    token, position = embedded[:, start - 1 : start].clone(), places[start - 1 : start].clone()
    hidden, logits = decode(token, position), []
    with distmm.record() as calls:
        if DEVICE == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                hidden = decode(token, position)
        for i in range(start, length):
            token.copy_(embedded[:, i : i + 1]), position.fill_(i)
            graph.replay() if DEVICE == "cuda" else hidden.copy_(decode(token, position))
            logits.append(model.lm_head(hidden))
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    steps = 1 if DEVICE == "cuda" else length - start
    return torch.cat(logits, 1), {name: count / steps for name, count in runs(calls).items()}


def assert_like_one_process(results, compute):
    """`compute(dtype)` gives the same list of results from one process."""
    truths = compute(torch.float64)
    if torch.float32 == DTYPE:
        torch.testing.assert_close(results, [truth.to(DTYPE) for truth in truths])
    else:
        for each in zip(results, compute(DTYPE), truths, strict=True):
            assert_as_accurate_overall(*each)


def stock(folder, dtype):
    """One process, and none of distmm: experts that are `"eager"` reach no registry."""
    return load(folder, dtype, experts_implementation="eager").to(DEVICE)


def train(model, steps=3):
    """The last step's logits, and all its gradients as one vector."""
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer, tokens, losses = torch.optim.SGD(parameters, 0.1, foreach=False), text(4, 12), []
    for _ in range(steps):
        optimizer.zero_grad()
        output = model(tokens, labels=tokens)
        output.loss.backward()
        optimizer.step()
        losses.append(output.loss.item())
    assert losses[-1] < losses[0]
    return [output.logits, torch.cat([whole(x.grad).flatten() for x in parameters])]


def adapted(model, layers=("q_proj", "o_proj", "up_proj", "down_proj")):
    config = peft.LoraConfig(r=8, target_modules=list(layers))
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    for seed, parameter in enumerate(x for x in model.parameters() if x.requires_grad):
        values = data.normal(parameter.shape, torch.bfloat16, seed) / 16
        own = parameter.detach()
        if isinstance(own, DTensor):
            (layout,), own = own.placements, own.to_local()
            values = values.chunk(dist.get_world_size(), layout.dim)[dist.get_rank()]
        own.copy_(values)
    return model


def styled(layer, style, mesh):
    """As transformers and peft apply a style."""
    for name, _ in list(layer.named_parameters()):
        style.shard_param(layer, name, mesh)
    return style.install_forward(layer, mesh)
