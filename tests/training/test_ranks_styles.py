"""`distmm.nn` against torch's styles of the same names."""

import copy
import inspect
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from support import data
from support.machine import DEVICE
from support.styles import OLDER_TORCH, assert_alike, block, build, step
from support.training import Collectives, leaf
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import distmm
from examples.train_llama import WIDTH, Block

GATHER, SCATTER, REDUCE = "all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"

pytestmark = pytest.mark.filterwarnings("ignore:.* falls back to torch's parallel style")


def compare(make, plan, mesh, x, seed=0):
    """Returns the counts of our collectives, forward and backward."""
    ours, theirs = (build(make, plan, mesh, styles) for styles in (distmm.nn, parallel))
    with Collectives() as seen:
        found = step(ours, x, seed=seed)
    expected = step(theirs, x, seed=seed)
    assert_alike(found, expected)
    if isinstance(found["output"], DTensor):
        assert found["output"].placements == expected["output"].placements
    return {name: count for name, count in seen.counts.items() if "matmul" in name}


def rows(mesh, *shape, dtype=torch.float64):
    return leaf(*shape, dtype=dtype, seed=mesh.get_rank())


@pytest.mark.parametrize("name", distmm.nn.__all__)
def test_the_arguments_are_torchs(name):
    assert inspect.signature(getattr(distmm.nn, name)) == inspect.signature(getattr(parallel, name))


def test_state_dicts_are_unchanged(mesh):
    ours, theirs = (block(mesh, styles).state_dict() for styles in (distmm.nn, parallel))
    assert list(ours) == list(theirs)
    for found, expected in zip(ours.values(), theirs.values(), strict=True):
        assert found.placements == expected.placements
        data.assert_same(found.to_local(), expected.to_local())


def test_a_block_takes_two_fused_calls_each_way_for_each_half(mesh):
    model, x = block(mesh, distmm.nn), rows(mesh, 3, 4, WIDTH)
    with Collectives() as forward:
        y = model(x)
    with Collectives() as backward:
        y.sum().backward()
    assert forward.counts == backward.counts == {GATHER: 2, SCATTER: 2}
    with torch.inference_mode(), Collectives() as inference:
        data.assert_same(model(x.detach()), y.detach())
    assert inference.counts == forward.counts


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_block_agrees(mesh, checkpointed):
    model, x, seed = block(mesh, distmm.nn), rows(mesh, 3, 4, WIDTH), mesh.get_rank()
    call = partial(checkpoint, model, use_reentrant=False) if checkpointed else model
    assert_alike(step(model, x, call, seed), step(block(mesh, parallel), x, seed=seed))


def test_a_compiled_block_agrees_and_stays_fused(mesh):
    model, x, seed = block(mesh, distmm.nn), rows(mesh, 3, 4, WIDTH), mesh.get_rank()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def call(x):
        x = x + model.attention(model.attention_norm(x))
        return x + checkpoint(model.ffn, model.ffn_norm(x), use_reentrant=False)

    assert_alike(step(model, x, call, seed), step(block(mesh, parallel), x, seed=seed))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(model, x, call)
    calls = [event.name for event in profile.events()]
    assert calls.count(f"distmm::{GATHER}") == 5  # the checkpoint repeats one
    assert calls.count(f"distmm::{SCATTER}") == 4
    assert not any("c10d" in name for name in calls)


@pytest.mark.compiles
@pytest.mark.skipif(OLDER_TORCH, reason="it fails on a dynamic DTensor that such a graph returns")
def test_a_compiled_module_takes_an_uneven_length_next(mesh):
    """Its hook and its forward pass are separate graphs, and the second time they are dynamic."""
    ffn = block(mesh, distmm.nn, local=False).ffn
    call = torch.compile(ffn, fullgraph=True, backend="aot_eager")
    for length in (6, 9):
        x = distribute_tensor(leaf(3, length, WIDTH).detach(), mesh, [Shard(1)])
        assert_alike(step(ffn, x, call), step(ffn, x))


def test_a_block_under_autocast_is_as_accurate_as_torchs(mesh):
    x = rows(mesh, 3, 8, WIDTH, dtype=torch.float32)

    def run(styles, narrow):
        model = block(mesh, styles, dtype=torch.float32)
        call = torch.autocast(DEVICE, torch.bfloat16, enabled=narrow)(model.forward)
        with Collectives() as seen:
            found = step(model, x, call)
        own = {n: y.to_local() if isinstance(y, DTensor) else y for n, y in found.items()}
        return own, seen.counts

    (ours, counts), (theirs, _), (truth, _) = (
        run(distmm.nn, True),
        *map(run, [parallel] * 2, [True, False]),
    )
    assert counts == {GATHER: 4, SCATTER: 4}
    for name, exact in truth.items():
        assert (ours[name] - exact).norm() <= 2 * (theirs[name] - exact).norm(), name


def test_an_uneven_sequence_as_a_dtensor(mesh):
    whole = leaf(3, 7, WIDTH).detach()
    model = block(mesh, distmm.nn, local=False)
    torch.manual_seed(0)
    alone = Block(bias=True).to(DEVICE, torch.float64)
    found = step(
        model, distribute_tensor(whole, mesh, [Shard(1)]), lambda x: model(x).full_tensor()
    )
    found = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}
    assert_alike(found, step(alone, whole))


def test_an_uneven_sequence_as_plain_tensors_says_how_to_pass_it(mesh):
    model, x = block(mesh, distmm.nn), leaf(3, 4 - mesh.get_rank(), WIDTH)
    message = "DTensor that has the whole shape: set use_local_output=False"
    with pytest.raises(distmm.MismatchError, match=message), distmm.init(mesh) as group:
        model.ffn(x)
        group.synchronize()


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize(
    ("given", "wanted", "calls"),
    [
        (Shard(1), None, {GATHER: 1, SCATTER: 1}),
        (Shard(0), Replicate(), {GATHER: 1, SCATTER: 1}),
        (Shard(1), Shard(1), {GATHER: 1, SCATTER: 1}),
        (Shard(2), None, {}),
        (None, None, {}),
    ],
    ids=str,
)
def test_colwise(mesh, given, wanted, calls, local):
    def plan(styles):
        layouts = {"input_layouts": given, "output_layouts": wanted}
        return styles.ColwiseParallel(**layouts, use_local_output=local)

    x = leaf(2, 4, 6 // (2 if given == Shard(2) else 1), seed=mesh.get_rank() * bool(given))
    assert compare(partial(nn.Linear, 6, 7), plan, mesh, x) == calls


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize(
    ("given", "wanted", "calls"),
    [
        (None, Shard(1), {GATHER: 1, SCATTER: 1}),
        (None, Shard(0), {GATHER: 1, SCATTER: 1}),
        (Replicate(), Shard(-1), {GATHER: 1, SCATTER: 1}),
        (None, None, {REDUCE: 1}),
        (None, Partial(), {}),
    ],
    ids=str,
)
def test_rowwise(mesh, given, wanted, calls, local):
    def plan(styles):
        layouts = {"input_layouts": given, "output_layouts": wanted}
        return styles.RowwiseParallel(**layouts, use_local_output=local)

    x = leaf(2, 5, 6) if given else rows(mesh, 2, 5, 3)
    assert compare(partial(nn.Linear, 6, 4), plan, mesh, x) == calls


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("style", ["ColwiseParallel", "RowwiseParallel"])
def test_other_layers_stay_torchs(mesh, style):
    def plan(styles):
        return getattr(styles, style)(input_layouts=Shard(0), output_layouts=Shard(0))

    assert compare(partial(Doubled, 6, 4), plan, mesh, rows(mesh, 2, 6)) == {}
    tokens = torch.tensor([[1, 4, mesh.get_rank()]], device=DEVICE)
    assert compare(partial(nn.Embedding, 6, 4), plan, mesh, tokens) == {}


class Branches(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.second, self.body = nn.Linear(6, 4), nn.Linear(6, 4, bias=False), body

    def forward(self, x):
        return self.body(self, x)


def whole_of(x):
    return x.to_local() if isinstance(x, DTensor) else x


def without_gradients(m, x):
    with torch.no_grad():
        gate = m.first(x)
    return gate * m.second(x)


def with_another_weight(m, x):
    weight = m.first.weight
    m.first.weight = nn.Parameter(2 * weight.detach(), requires_grad=False)
    gate = m.first(x)
    m.first.weight = weight
    return gate * m.second(x)


def with_a_change_to(name, m, x):
    with torch.no_grad():
        m.get_parameter(name).mul_(2)
    return m.first(x) * m.second(x)


def with_its_gradient_reversed(m, x):
    x.register_hook(torch.neg)
    return m.first(x) * m.second(x)


BODIES = {
    "both": lambda m, x: m.second(x) * m.first(x),
    "one": lambda m, x: m.second(x),
    "twice": lambda m, x: m.first(x) * m.first(x) + m.second(x),
    "changed": lambda m, x: m.first(x.sin()) * m.second(x),
    "read": lambda m, x: m.first(x) * m.second(x) + whole_of(x)[..., :2],
    "frozen": without_gradients,
    "replaced weight": with_another_weight,
    "changed weight": partial(with_a_change_to, "first.weight"),
    "changed bias": partial(with_a_change_to, "first.bias"),
    "hooked": with_its_gradient_reversed,
}


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("body", BODIES)
def test_a_module_may_do_anything_with_its_gathered_input(mesh, body, local):
    def plan(styles):
        layouts = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
        columns = dict.fromkeys(["0.first", "0.second"], styles.ColwiseParallel())
        return {**columns, "0": styles.PrepareModuleInput(**layouts, use_local_output=local)}

    def make():
        return nn.Sequential(Branches(BODIES[body]))

    calls = {GATHER: 1} if body == "hooked" else {GATHER: 1, SCATTER: 1}
    assert compare(make, plan, mesh, rows(mesh, 2, 3, 6)) == calls


@torch.no_grad()
def test_an_input_by_keyword_that_is_changed_in_place(mesh):
    def run(styles):
        model = build(
            partial(Branches, lambda m, x: m.first(x) + m.second(x.mul_(2))),
            lambda styles: dict.fromkeys(["first", "second"], styles.ColwiseParallel()),
            mesh,
            styles,
        )
        style = styles.PrepareModuleInput(
            input_kwarg_layouts={"x": Shard(1)}, desired_input_kwarg_layouts={"x": Replicate()}
        )
        with Collectives() as seen:
            return parallel.parallelize_module(model, mesh, style)(
                x=rows(mesh, 2, 3, 6)
            ), seen.counts

    ours, counts = run(distmm.nn)
    torch.testing.assert_close(ours, run(parallel)[0])
    assert counts == {GATHER: 1}


class Checkpointing(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.up, self.down, self.reentrant = nn.Linear(16, 16), nn.Linear(16, 16), reentrant

    def hidden(self, x):
        return nn.functional.gelu(self.up(x))

    def forward(self, x):
        return self.down(checkpoint(self.hidden, x, use_reentrant=self.reentrant))


def checkpointing(mesh, styles, reentrant=False):
    def plan(styles):
        layouts = {"input_layouts": Shard(0), "desired_input_layouts": Replicate()}
        return {
            "0": styles.PrepareModuleInput(**layouts),
            "0.up": styles.ColwiseParallel(use_local_output=False),
            "0.down": styles.RowwiseParallel(output_layouts=Shard(0), use_local_output=False),
        }

    return build(lambda: nn.Sequential(Checkpointing(reentrant)), plan, mesh, styles)


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("length", [8, 3])
def test_a_checkpoint_between_the_gather_and_a_layer(mesh, length, reentrant, outer):
    ours, theirs = (checkpointing(mesh, styles, reentrant) for styles in (distmm.nn, parallel))
    x, call = rows(mesh, length, 16), partial(checkpoint, ours, use_reentrant=False)
    assert_alike(step(ours, x, call if outer else ours), step(theirs, x))


@pytest.mark.compiles
def test_a_compiled_checkpoint_between_the_gather_and_a_layer(mesh):
    ours, x = checkpointing(mesh, distmm.nn), rows(mesh, 8, 16)
    call = torch.compile(lambda x: ours(x), fullgraph=True, backend="aot_eager")
    assert_alike(step(ours, x, call), step(checkpointing(mesh, parallel), x))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(6, 4), nn.Linear(6, 4), nn.Linear(4, 6)

    def forward(self, x):
        return self.down(self.gate(x).sin() * self.up(x))


def stack(mesh, styles, local=False):
    """Each style once: a gather for two column layers, a row layer, and a column layer alone."""

    def plan(styles):
        layouts = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
        return {
            "0": styles.PrepareModuleInput(**layouts, use_local_output=local),
            **dict.fromkeys(["0.gate", "0.up"], styles.ColwiseParallel()),
            "0.down": styles.RowwiseParallel(output_layouts=Shard(1)),
            "1": styles.ColwiseParallel(input_layouts=Shard(1)),
        }

    return build(lambda: nn.Sequential(Pair(), nn.Linear(6, 4)), plan, mesh, styles)


LINEARS = ["0.up", "0.down", "1"]


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


class Adapter(nn.Module):
    """It wraps a layer, as peft's do."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x.to(self.base.weight.dtype)) + self.base(x * x)


class Growing(nn.Module):
    """A parametrization that shows how often it is run."""

    calls = 0

    def forward(self, weight):
        self.calls += 1
        return weight * self.calls


def subclass(model, name):
    model.get_submodule(name).__class__ = Shifted


def wrap_forward(model, name):
    layer = model.get_submodule(name)
    inner = layer.forward
    layer.forward = lambda x: inner(x) * (x.shape[1] + x.placements[0].is_shard())


def wrap_layer(model, name):
    model.set_submodule(name, Adapter(model.get_submodule(name)))


def compute_weight(model, name):
    parametrize.register_parametrization(model.get_submodule(name), "weight", Growing())


def clamp_in_a_hook(model, name):
    def clamp(layer, _):
        layer.weight.data.clamp_(-0.1, 0.1)

    model.get_submodule(name).register_forward_pre_hook(clamp)


@pytest.mark.parametrize("name", LINEARS)
@pytest.mark.parametrize(
    "change", [subclass, wrap_forward, wrap_layer, compute_weight, clamp_in_a_hook]
)
def test_a_layer_may_be_changed_afterwards(mesh, change, name):
    def run(styles):
        model = stack(mesh, styles)
        change(model, name)
        return step(model, rows(mesh, 2, 3, 6))

    assert_alike(run(distmm.nn), run(parallel))


def test_layers_may_share_a_weight_but_not_a_bias(mesh):
    def run(styles):
        model = stack(mesh, styles)
        model[0].up.weight = model[0].gate.weight
        model[0].forward = lambda x: model[0].down(model[0].up(x).sin() * model[0].gate(x))
        return step(model, rows(mesh, 2, 3, 6))

    assert_alike(run(distmm.nn), run(parallel))


HOOKS = {
    "before": lambda layer, hook: layer.register_forward_pre_hook(hook),
    "first before": lambda layer, hook: layer.register_forward_pre_hook(hook, prepend=True),
    "all before": lambda _, hook: register_module_forward_pre_hook(hook),
    "after": lambda layer, hook: layer.register_forward_hook(hook),
    "first after": lambda layer, hook: layer.register_forward_hook(hook, prepend=True),
    "all after": lambda _, hook: register_module_forward_hook(hook),
}


@pytest.mark.parametrize(("replaces", "local"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("name", ["0", *LINEARS])
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_sees_what_torch_shows_it(mesh, kind, name, replaces, local):
    def run(styles):
        model, seen = stack(mesh, styles, local), []
        layer = model.get_submodule(name)

        def hook(module, inputs, *output):
            if module is not layer:
                return None
            for x in (*inputs, *output):
                seen.append((getattr(x, "placements", None), whole_of(x).detach() + 0))
            return 2 * (*inputs, *output)[-1] if replaces else None

        with HOOKS[kind](layer, hook):
            return step(model, rows(mesh, 2, 3, 6)), *zip(*seen, strict=True)

    ours, theirs = run(distmm.nn), run(parallel)
    assert ours[1] == theirs[1]
    torch.testing.assert_close(ours[2], theirs[2])
    assert_alike(ours[0], theirs[0])


@pytest.mark.parametrize("training", [False, True])
def test_one_rank_alone_may_log_outputs_and_count_flops(mesh, training):
    model, x, alone = stack(mesh, distmm.nn), rows(mesh, 2, 3, 6), mesh.get_rank() == 0
    for module in model.modules() if alone else ():
        module.register_forward_hook(lambda *_: None)
    counter = FlopCounterMode(display=False) if alone and training else nullcontext()
    with torch.set_grad_enabled(training), Collectives() as seen, counter:
        y = model(x)
    assert seen.counts == {GATHER: 2, SCATTER: 1}
    torch.testing.assert_close(y, stack(mesh, parallel)(x))


def test_a_deep_copy_multiplies_only_by_its_own_weights(mesh):
    def run(styles):
        original = stack(mesh, styles)
        model = copy.deepcopy(original)
        with torch.no_grad():
            for parameter in original.parameters():
                parameter.fill_(torch.nan)
        with Collectives() as seen:
            found = step(model, rows(mesh, 2, 3, 6))
        assert all(parameter.grad is None for parameter in original.parameters())
        return found, seen.counts

    ours, counts = run(distmm.nn)
    assert_alike(ours, run(parallel)[0])
    assert counts == {GATHER: 3, SCATTER: 3}


@contextmanager
def fallbacks(mesh, strict):
    """Afterwards, the list holds the warnings."""
    messages = []
    with distmm.init(mesh, strict=strict), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(x.message) for x in caught if "torch's parallel style" in str(x.message)]


def test_a_strict_group_names_each_layer_that_falls_back_once(mesh):
    def plan(styles):
        return {"0": styles.ColwiseParallel(), "1": styles.RowwiseParallel()}

    model = build(lambda: nn.Sequential(Doubled(6, 4), Doubled(4, 6)), plan, mesh, distmm.nn)
    for strict in (False, True):
        with fallbacks(mesh, strict) as messages:
            model(model(leaf(2, 6)))
        reason = "falls back to torch's parallel style: it is a Doubled with a forward of its own"
        assert messages == [f"Sequential.{i} {reason}" for i in range(2) if strict]


@pytest.mark.parametrize(
    ("change", "name", "reason"),
    [
        (subclass, "0.up", "a forward of its own"),
        (wrap_forward, "0.down", "a forward of its own"),
        (compute_weight, "0.up", "computed after the gather"),
        (clamp_in_a_hook, "0.up", "pre-hook"),
        (clamp_in_a_hook, "1", "pre-hook"),
    ],
)
def test_a_strict_group_says_why(mesh, change, name, reason):
    model = stack(mesh, distmm.nn)
    change(model, name)
    with fallbacks(mesh, True) as messages:
        model(rows(mesh, 2, 3, 6))
    (message,) = messages
    assert message.startswith(f"Sequential.{name} falls back") and reason in message


def test_a_lost_product_warns_without_strict(mesh):
    model = checkpointing(mesh, distmm.nn)
    with fallbacks(mesh, False) as messages:
        step(model, rows(mesh, 8, 16))
        step(block(mesh, distmm.nn), rows(mesh, 3, 4, WIDTH))
    (message,) = messages
    assert message.startswith("Sequential.0.up falls back") and "is lost" in message


@pytest.mark.compiles
def test_compiled_models_share_a_graph_and_warn(mesh):
    models, x = (
        [stack(mesh, styles) for styles in (distmm.nn, distmm.nn, parallel)],
        rows(mesh, 2, 3, 6),
    )
    for model in models:
        subclass(model, "0.up")
        model[1].register_forward_hook(lambda _, inputs, y: y * inputs[0].shape[1])
    call = torch.compile(lambda model, x: model(x), fullgraph=True, backend="eager")
    with fallbacks(mesh, True) as messages:
        call(models[0], x)
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(call(models[1], x), models[2](x))
    assert [message.split()[0] for message in messages] == ["Sequential.0.up"]
