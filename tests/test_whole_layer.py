"""The layers that the suite `whole-layer` times, and its check, on a CPU.

tests/training/test_ranks_whole_layer.py has what takes several ranks.
"""

from functools import partial

import pytest
import torch
from support.decoders import DENSE, WITH_EXPERTS
from torch.nn import functional

import distmm
from distmm.bench import decoder, whole_layer
from distmm.bench.decoder import Parts, Sizes, forward
from distmm.bench.decoder_steps import Alone, AloneOnShard

CPU = torch.device("cpu")
each_share = pytest.mark.parametrize("share", [DENSE, WITH_EXPERTS], ids=lambda share: share.name)


def drawn(*sizes, dtype=torch.float32):
    torch.manual_seed(0)
    return Sizes(*sizes).random_batch(CPU, dtype), Sizes(*sizes).random_weights(CPU, dtype)


def in_transformers(share, layer):
    """A model of that one layer."""
    import transformers

    sizes = {"hidden_size": share.hidden, "head_dim": share.head, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": share.heads, "num_key_value_heads": share.kv_heads}
    sizes |= {"vocab_size": 8, "rms_norm_eps": decoder.EPS, "rope_theta": 1e6}
    q, k, v = layer.qkv.split([n * share.head for n in (share.heads, *[share.kv_heads] * 2)])
    attention = {"q_proj": q, "k_proj": k, "v_proj": v, "o_proj": layer.out}
    if share.experts:
        sizes |= {"num_experts": share.experts, "num_experts_per_tok": share.top_k}
        config = transformers.Qwen3MoeConfig(
            **sizes, moe_intermediate_size=share.inner, norm_topk_prob=True
        )
        attention["q_norm"], attention["k_norm"] = layer.head_norms
        mlp = {"experts.gate_up_proj": layer.up, "experts.down_proj": layer.down}
        mlp["gate.weight"] = layer.router
    else:
        config = transformers.LlamaConfig(**sizes, intermediate_size=share.inner)
        gate, up = layer.up.chunk(2)
        mlp = {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": layer.down}
    model = transformers.AutoModel.from_config(config)
    own = model.layers[0]
    own.self_attn.load_state_dict({f"{name}.weight": x for name, x in attention.items()})
    own.mlp.load_state_dict(mlp)
    own.post_attention_layernorm.load_state_dict({"weight": layer.norm})
    model.norm.load_state_dict({"weight": layer.next_norm})
    return model


@each_share
@torch.no_grad()
def test_a_prefill_and_a_decode_step_are_those_of_transformers(share):
    batch, layer = drawn(share, 1, 2, 6, 6)
    model, picks = in_transformers(share, layer), []
    if share.experts:
        model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, x: picks.append(x[1]))
    expected = model(inputs_embeds=batch.residual.view(2, 6, -1)).last_hidden_state
    x = functional.rms_norm(batch.residual, [share.hidden], eps=decoder.EPS)
    batch = batch._replace(x=x, picks=picks[0] if picks else None)
    torch.testing.assert_close(forward(Alone(), Parts(), batch, layer)[0], expected.flatten(0, 1))

    layer.keys[:, :, -1] = layer.values[:, :, -1] = torch.nan
    last = [None if rows is None else rows[5::6] for rows in batch[:3]]
    step = decoder.Batch(*last, batch.positions[-1:], batch.turns)
    torch.testing.assert_close(forward(Alone(), Parts(), step, layer)[0], expected[:, -1])


def test_each_baseline_has_one_ranks_share_of_the_picks(monkeypatch):
    batch, layer = drawn(WITH_EXPERTS, 2, 1, 8, 8)
    multiply, rows = torch._grouped_mm, []
    monkeypatch.setattr(
        torch, "_grouped_mm", lambda a, b, ends: rows.append(int(ends[-1])) or multiply(a, b, ends)
    )
    forward(Alone(), Parts(), batch, layer)
    forward(AloneOnShard(batch.x), Parts(), batch.shard(0, 2), layer)
    assert rows == [batch.picks.numel() // 2] * 4


@pytest.fixture
def contenders(monkeypatch):
    """On one rank. Inductor takes long for a CPU, so it is left out."""
    monkeypatch.setattr(whole_layer, "_compiled", partial(whole_layer._compiled, backend="eager"))
    torch.compiler.reset()
    with distmm.init(device="cpu") as group:
        yield lambda form, *inputs: whole_layer.contenders(form, group, group, *inputs)


@each_share
@pytest.mark.parametrize(("form", "sequences", "new"), [(0, 3, 1), (0, 1, 16), (1, 1, 16)])
def test_both_sides_compute_the_same_layer(contenders, share, form, sequences, new):
    batch, layer = drawn(share, 1, sequences, new, 16, dtype=torch.bfloat16)
    ours, torchs = contenders(whole_layer.FORMS[form], batch, layer).values()
    with distmm.record() as calls:
        found = ours(layer)
    assert sum(entry.runs for entry in calls) == (3 if share.experts else 4)
    for result, expected in zip(found, torchs(layer), strict=True):
        assert (result - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("share", "form", "operation"),
    [
        (DENSE, 0, "matmul"),
        (DENSE, 0, "matmul_all_reduce_norm"),
        (DENSE, 1, "all_gather_matmul"),
        (WITH_EXPERTS, 0, "moe_all_reduce"),
        (WITH_EXPERTS, 1, "matmul_reduce_scatter_norm"),
        (WITH_EXPERTS, 1, "moe"),
    ],
)
def test_a_wrong_layer_is_not_timed(contenders, monkeypatch, share, form, operation):
    right = getattr(distmm, operation)
    monkeypatch.setattr(distmm, operation, lambda a, *x, **named: right(1.25 * a, *x, **named))
    with pytest.raises(distmm.DistmmError, match=r"distmm's .* layer is wrong"):
        contenders(whole_layer.FORMS[form], *drawn(share, 2, 1, 16, 16, dtype=torch.bfloat16))
