"""Random layers of experts, and what `moe` promises for them."""

from typing import NamedTuple

import torch

import distmm
from support import data, scaled
from support.activations import GATED, activated

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64
TOKENS = ("x", "expert_ids", "expert_weights")
EXPERTS = ("w_in", "w_out", "bias_in", "bias_out")
LEAVES = ("x", "expert_weights", *EXPERTS)


class Layer(NamedTuple):
    given: dict  # the arguments that aren't the tokens'
    exact: dict  # in float64, what the weights and biases stand for

    def share(self, first, count):
        """Of the rank that holds those experts."""

        def own(x):
            return x[first : first + count] if isinstance(x, torch.Tensor) else x

        return Layer(*({name: own(x) for name, x in part.items()} for part in self))


def random_layer(rng, name, sizes, dtype, device, fp8=None, biased=None, layout=None):
    """Its values are small multiples of powers of two. `fp8` is the form of any scales."""
    (experts, hidden, inner), given, exact = sizes, {"activation": name}, {}
    width = inner * (1 + (name in GATED))
    for side, (k, n) in (("in", (hidden, width)), ("out", (inner, hidden))):
        w, shrink = f"w_{side}", 2.0 ** -((k.bit_length() + 2) // 2)
        if fp8:
            block, layouts = scaled.B_FORMS[fp8], (layout or "transposed", rng.choice(data.LAYOUTS))
            given[w], scale, values = scaled.operand(
                (experts, k, n), block, rng.getrandbits(30), device, layouts
            )
            given[f"scale_{side}"], exact[w] = scale * shrink / 2, values * shrink / 2
        else:
            exact[w] = data.integers((experts, k, n), FP64, rng.getrandbits(30)).to(device) * shrink
            given[w] = data.laid_out(exact[w].to(dtype), layout or rng.choice(data.LAYOUTS), device)
        if rng.random() < 0.5 if biased is None else biased:
            bias = data.integers((experts, n), FP64, rng.getrandbits(30)).to(device) / 4
            exact[f"bias_{side}"] = bias
            given[f"bias_{side}"] = data.laid_out(bias.to(dtype), rng.choice(data.LAYOUTS), device)
    return Layer(given, exact)


def random_tokens(rng, count, top_k, hidden, choices, dtype, device, layout=None):
    """Each id is one of `choices`. A pick that is skipped has NaN for its weight."""
    ids = torch.tensor(rng.choices(choices, k=count * top_k), dtype=torch.int64).view(count, top_k)
    weights = data.integers((count, top_k), FP32, rng.getrandbits(30)) / 4
    x = data.integers((count, hidden), FP32, rng.getrandbits(30)) / 2
    kinds = (
        dtype,
        rng.choice([torch.int32, torch.int64]),
        rng.choice([BF16, torch.half, FP32, FP64]),
    )
    values = x, ids, weights.masked_fill(ids < 0, torch.nan)
    return {
        name: data.laid_out(value.to(kind), layout or rng.choice(data.LAYOUTS), device, 77)
        for name, value, kind in zip(TOKENS, values, kinds, strict=True)
    }


def joined(each):
    """Several ranks' tokens as one's."""
    kinds = each[0]["x"].dtype, torch.int64, FP64
    pairs = zip(TOKENS, kinds, strict=True)
    return {name: torch.cat([own[name].to(kind) for own in each]) for name, kind in pairs}


def by_loop(given, rounded=lambda x: x, sent=lambda x: x):
    """Expert by expert, in the dtype of `x`. Ids that name no expert are skipped."""
    x, ids, weights = (given[name] for name in TOKENS)
    outputs = x.new_zeros(*ids.shape, x.shape[1])
    for expert in range(len(given["w_in"])):
        picks = torch.where(ids == expert)
        rows = sent(x[picks[0]]) @ given["w_in"][expert]
        rows = rows + given["bias_in"][expert] if "bias_in" in given else rows
        rows = sent(rounded(activated(rows, given["activation"]))) @ given["w_out"][expert]
        rows = rows + given["bias_out"][expert] if "bias_out" in given else rows
        outputs = outputs.index_put(picks, rounded(rows))
    known = (ids >= 0) & (ids < len(given["w_in"]))
    return (outputs * torch.where(known, weights, 0).to(x.dtype)[..., None]).sum(1)


def promised(tokens, layer):
    """In float64, with every rounding that `moe` makes but the last."""
    dtype = tokens["x"].dtype

    def sent(x):
        if layer.given["w_in"].dtype != scaled.FP8:
            return x
        q, scales = distmm.quantize(x.cpu())
        return (q.double() * scales.repeat_interleave(128, 1)[:, : x.shape[1]]).to(x.device)

    given = tokens | layer.given | layer.exact | {"x": tokens["x"].double()}
    return by_loop(given, lambda x: x.to(dtype).double(), sent)


def assert_right(result, expected, layer):
    """Exact where all sums are. Else a few of the values that were rounded may have gone the other
    way, each by a last place."""
    dtype, fp8 = result.dtype, layer.given["w_in"].dtype == scaled.FP8
    if layer.given["activation"] == "relu" and not fp8:
        return data.assert_same(result, expected.to(dtype))
    assert result.shape == expected.shape
    step = max(torch.finfo(dtype).eps, 2**-6 * fp8, 2**-20 * (dtype == FP32), 2**-48)
    sizes = expected.norm(dim=1)
    assert ((result - expected).norm(dim=1) <= step * (sizes + sizes.mean())).all()


def check_moe(rng, name, sizes, count, top_k, dtype, device, fp8=None, choices=None, **options):
    layer = random_layer(rng, name, sizes, dtype, device, fp8, **options)
    choices = choices or range(-1, sizes[0])
    tokens = random_tokens(rng, count, top_k, sizes[1], choices, dtype, device)
    out = data.laid_out(torch.ones_like(tokens["x"]), rng.choice(data.LAYOUTS), device, 999)
    assert distmm.moe(**tokens, **layer.given, out=out) is out
    assert_right(out, promised(tokens, layer), layer)
    assert data.surroundings_intact(out, 999)


def gradients(function, given, arriving, dtype=None):
    """By name. With a `dtype`, the leaves are converted to it first."""
    leaves = {name: given[name].detach() for name in LEAVES if name in given}
    leaves = {name: x.to(dtype or x.dtype).requires_grad_() for name, x in leaves.items()}
    result = function(given | leaves)
    found = torch.autograd.grad(
        result, [*leaves.values()], arriving.to(result.dtype), materialize_grads=True
    )
    return dict(zip(leaves, found, strict=True))


def assert_gradients(found, truth, dtype):
    """Each has a few roundings to that dtype behind it, and may have one to its own."""
    assert found.keys() == truth.keys()
    for name, exact in truth.items():
        assert found[name].shape == exact.shape
        step = 2 * max(torch.finfo(dtype).eps, torch.finfo(found[name].dtype).eps, 2**-48)
        rows, wrong = (x.flatten(1).norm(dim=1) for x in (exact, found[name] - exact))
        step *= 4 if dtype == FP32 else 1
        assert (wrong <= step * (rows + rows.mean())).all(), name
        assert not found[name][rows == 0].any() or name in ("x", "expert_weights"), name


def check_gradients(rng, name, sizes, count, top_k, dtype, device, choices=None, **options):
    layer = random_layer(rng, name, sizes, dtype, device, **options)
    choices = choices or range(-1, sizes[0])
    given = random_tokens(rng, count, top_k, sizes[1], choices, dtype, device) | layer.given
    arriving = data.integers(given["x"].shape, dtype, rng.getrandbits(30))
    arriving = data.laid_out(arriving, rng.choice(data.LAYOUTS), device)
    found = gradients(lambda x: distmm.moe(**x), given, arriving)
    assert_gradients(found, gradients(by_loop, given, arriving, FP64), dtype)
    return given, arriving, found
