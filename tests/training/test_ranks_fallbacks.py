"""Where a program could tell that `distmm.nn` fuses, it does what torch's styles do."""

import copy
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from support import docs
from support.styles import Doubled, assert_alike, block, build, rows, step, whole_of
from support.training import Collectives, leaf
from torch import nn
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import distmm
from examples.train_llama import WIDTH

GATHER, SCATTER, REDUCE = "all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"

pytestmark = pytest.mark.filterwarnings("ignore:.* falls back to torch's parallel style")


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


def stack(mesh, styles, local=False, dtype=torch.float64):
    """Each style once: a gather for two column layers, a row layer, and a column layer alone."""

    def plan(styles):
        layouts = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
        return {
            "0": styles.PrepareModuleInput(**layouts, use_local_output=local),
            **dict.fromkeys(["0.gate", "0.up"], styles.ColwiseParallel()),
            "0.down": styles.RowwiseParallel(output_layouts=Shard(1)),
            "1": styles.ColwiseParallel(input_layouts=Shard(1)),
        }

    return build(lambda: nn.Sequential(Pair(), nn.Linear(6, 4)), plan, mesh, styles, dtype)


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
    quoted = docs.example("training.md", "When a style falls back to torch's", "")
    assert messages[0] == quoted.strip()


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
    dtype = torch.bfloat16  # on a GPU, a strict group refuses float64
    model = stack(mesh, distmm.nn, dtype=dtype)
    change(model, name)
    with fallbacks(mesh, True) as messages:
        model(rows(mesh, 2, 3, 6, dtype=dtype))
    (message,) = messages
    assert message.startswith(f"Sequential.{name} falls back") and reason in message
    with distmm.record() as calls:  # which needs no strict group, and counts each time
        model(rows(mesh, 2, 3, 6, dtype=dtype)), model(rows(mesh, 2, 3, 6, dtype=dtype))
    (entry,) = (entry for entry in calls if entry.kernel is None)
    assert (entry.name, entry.runs) == (f"Sequential.{name}", 2) and reason in entry.fallback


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
