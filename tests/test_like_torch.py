"""Every operation behaves as torch's own do, or refuses clearly.

tests/ranks/test_ranks_like_torch.py has what takes several ranks.
"""

import inspect
import itertools
import re

import numpy as np
import pytest
import test_arguments
import test_layer_arguments
import torch
from support import calls, data, writers
from support.calls import K, M, N, arguments, array_names, call, mapped, tensors, tracked
from support.machine import DEVICE, FULL
from support.thresholds import BF16, C64, FP8, FP32, GATHER, MATMUL, NORMS, OPERATIONS, name_of
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import distmm

every_operation = pytest.mark.parametrize("operation", OPERATIONS)
every_array = pytest.mark.parametrize(
    ("operation", "name"), [(op, name) for op in OPERATIONS for name in array_names(op, FP8)]
)


@pytest.fixture
def group():
    with distmm.init(device=DEVICE) as opened:
        yield opened


@pytest.fixture
def cpu_group():
    with distmm.init(device="cpu") as opened:
        yield opened


def arguments_with(name, operation, group):
    return arguments(operation, group, FP8 if name.startswith("scale") else FP32)


def compiled(operation, given):
    torch.compiler.reset()
    function = getattr(distmm, operation)
    return torch.compile(lambda given: function(**given), backend="aot_eager")(given)


OTHER_DEVICES = ["meta", pytest.param("cpu", marks=pytest.mark.gpu)]


def ways_to_pass_an_array():
    for operation, gradients in itertools.product(OPERATIONS, (False, True)):
        # Compiling is slow, so it gets one array of each kind.
        few = ("bias", "residual", "weight") if gradients else ("norm_bias", "scale_a")
        few = few if FULL or operation in (GATHER, "matmul_all_reduce_norm") else ()
        for name in array_names(operation, FP8):
            for way in [call, calls.call_operator] + [compiled] * (name in few):
                label = f"{operation}-{name}-{way.__name__}" + "-gradients" * gradients
                yield pytest.param(operation, name, gradients, way, id=label)


@pytest.mark.parametrize(("operation", "name", "gradients", "way"), list(ways_to_pass_an_array()))
@pytest.mark.parametrize("elsewhere", OTHER_DEVICES)
def test_an_array_on_another_device_is_named(group, operation, name, gradients, way, elsewhere):
    good = arguments_with(name, operation, group)
    expected = call(operation, good)
    bad = good | {name: good[name].to(elsewhere)}
    with pytest.raises(ValueError, match=rf"\b{name}\S* is on (device )?{elsewhere}"):
        way(operation, tracked(bad) if gradients else bad)
    data.assert_same(call(operation, good), expected)


@pytest.mark.parametrize("gradients", [False, True], ids=["plain", "gradients"])
@pytest.mark.parametrize("name", ["b", "bias", "scale_b"])
@pytest.mark.parametrize("elsewhere", OTHER_DEVICES)
def test_so_is_a_later_entry_of_a_list(group, name, gradients, elsewhere):
    given = calls.with_two_weights(arguments_with(name, GATHER, group))
    given[name][1] = given[name][1].to(elsewhere)
    with pytest.raises(ValueError, match=rf"\b{name}\S* is on device {elsewhere}"):
        call(GATHER, tracked(given) if gradients else given)


def bad_arguments():
    """The other files' cases, each for every operation that has those keywords."""
    shared = [*test_arguments.SHARED, *test_arguments.COLLECTIVE]
    cases = [(getattr(distmm, name), *case) for name in OPERATIONS for case in shared]
    for index, (function, _, message, change) in enumerate([*cases, *test_layer_arguments.CASES]):
        changes, operation = change(), function.__name__
        if not changes.keys() <= inspect.signature(function).parameters.keys():
            continue
        if any(x.requires_grad for x in tensors(changes)):
            continue
        if operation in NORMS and "out" in changes and index < len(cases):
            change = _with_out_as_h(change)
        # With gradients any `out` is refused. Overlaps and limits are found when a graph runs.
        traced = not re.search("overlap|too large", message)
        for mode in ["gradients"] * ("out" not in changes) + ["fake"] * traced:
            yield pytest.param(operation, change, mode, id=f"{operation}-{mode}-{message}")


def _with_out_as_h(change):
    return lambda: (changes := change()) | {"out": (None, changes["out"])}


@pytest.mark.parametrize(("operation", "change", "mode"), list(bad_arguments()))
def test_a_bad_argument_gets_the_same_error_in_every_mode(group, operation, change, mode):
    ones = test_arguments.ones
    given = {"a": ones(4, 6), "b": ones(6, 8)}
    given |= {"weight": ones(8)} if operation in NORMS else {}
    given |= ({} if operation == MATMUL else {"group": group}) | change()

    def error(given):
        with pytest.raises((ValueError, TypeError)) as caught:
            call(operation, given)
        return caught.type, str(caught.value).replace("FakeTensor", "Tensor")

    plain = error(given)
    if mode == "gradients":
        assert error(tracked(given)) == plain
    else:
        fake = FakeTensorMode()
        given = mapped(fake.from_tensor, given)
        with fake:
            assert error(given) == plain


@pytest.mark.parametrize(
    ("operation", "index"),
    [(op, index) for op in OPERATIONS for index in range(2 if op in (*NORMS, GATHER) else 1)],
)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
@pytest.mark.parametrize("layout", ["dense", "stepped"])
def test_backward_notices_that_out_was_overwritten(group, operation, index, dtype, layout):
    given = arguments(operation, group, dtype)
    given = calls.with_two_weights(given) if operation == GATHER else given
    out = mapped(lambda x: data.laid_out(x, layout, group.device), call(operation, given))
    versions = [x._version for x in tensors(given)]
    for _ in range(2):
        x = tensors(out)[index]
        loss = (torch.ones_like(x, requires_grad=True) * x).sum()
        call(operation, given | {"out": out})
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert [x._version for x in tensors(given)] == versions


@pytest.mark.parametrize("operation", [*NORMS, GATHER])
def test_a_single_out_of_an_operation_that_takes_several(group, operation):
    given = arguments(operation, group)
    x = given.get("residual", torch.zeros(M, N, device=group.device))
    before = x._version
    call(operation, given | {"out": x if operation == GATHER else (None, x)})
    assert x._version > before


@every_operation
def test_out_may_be_an_inference_tensor_which_has_no_version(group, operation):
    given = arguments(operation, group)
    expected = call(operation, given)
    with torch.inference_mode():
        out = mapped(torch.zeros_like, expected)
        call(operation, given | {"out": out})
    data.assert_same(out, expected)


def negated(x):
    return torch._neg_view(-x)


def imaginary_part_of_a_conjugate(x):
    return torch.complex(x + 1, -x).conj().imag


def conjugated(x):
    return x.conj().resolve_conj().conj()


def lazy_views():
    kinds = [(negated, dtype) for dtype in (BF16, FP32, FP8, C64)]
    for view, dtype in [*kinds, (imaginary_part_of_a_conjugate, FP32), (conjugated, C64)]:
        for operation in (op for op in OPERATIONS if not (op in NORMS and dtype == C64)):
            # Torch can't negate FP8 itself.
            names = ["scale_a", "scale_b"] if dtype == FP8 else [*array_names(operation), "out"]
            for name in names:
                for lazy in [view, imaginary_part_of_a_conjugate][: 1 + (dtype == FP8)]:
                    label = f"{operation}-{name_of(dtype)}-{name}-{lazy.__name__}"
                    yield pytest.param(operation, dtype, name, lazy, id=label)


@pytest.mark.parametrize(("operation", "dtype", "name", "view"), list(lazy_views()))
def test_a_lazy_sign_counts(group, operation, dtype, name, view):
    """Each view has the values of the tensor that it replaces, and other bits in memory."""
    given = arguments(operation, group, dtype)
    if operation == GATHER:
        given = calls.with_two_weights(given) | {"return_gathered": dtype != FP8}
    expected = call(operation, given)
    if name == "out":
        results = expected[0] if operation == GATHER else expected
        given["out"] = mapped(torch.ones_like, results)
    given[name] = mapped(view, given[name])
    assert all(x.is_neg() or x.is_conj() for x in tensors(given[name]))
    data.assert_same(call(operation, given), expected)
    if name == "out":
        data.assert_same(given["out"], results)


@every_array
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad], ids=lambda f: f.__name__)
def test_a_dual_tensor_is_refused(group, operation, name, mode):
    given = arguments_with(name, operation, group)
    expected = call(operation, given)
    with forward_ad.dual_level(), mode():
        dual = forward_ad.make_dual(given[name], torch.ones_like(given[name]))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            call(operation, given | {name: dual})
        data.assert_same(call(operation, given), expected)


@every_operation
def test_so_is_one_beside_gradients_or_as_out(group, operation):
    given = arguments(operation, group)
    results = call(operation, given)
    with forward_ad.dual_level():
        a, out = mapped(
            lambda x: forward_ad.make_dual(x, torch.ones_like(x)), (given["a"], results)
        )
        for changed in (tracked(given) | {"a": a}, given | {"out": out}):
            with pytest.raises(NotImplementedError, match="forward-mode"):
                call(operation, changed)


@pytest.mark.parametrize(
    ("operation", "name"), [(op, name) for op in OPERATIONS for name in (*array_names(op), "out")]
)
def test_a_masked_array_is_refused(cpu_group, operation, name):
    given = mapped(torch.Tensor.numpy, arguments(operation, cpu_group))
    given["out"] = call(operation, given)
    given[name] = mapped(lambda x: np.ma.masked_equal(x, x.flat[0]), given[name], np.ndarray)
    with pytest.raises(TypeError, match="masked"):
        call(operation, given)


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, x])),
    "grad": lambda f, x: torch.func.grad(f)(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
}


@every_operation
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["a", "b", "bias"])
def test_torch_func_is_refused_and_the_group_goes_on(group, operation, transform, name):
    given = arguments(operation, group)
    expected = call(operation, given)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        TRANSFORMS[transform](
            lambda x: tensors(call(operation, given | {name: x}))[0].sum(), given[name]
        )
    group.check()
    data.assert_same(call(operation, given), expected)


@pytest.mark.parametrize(
    ("operation", "form"),
    [(op, form) for op in OPERATIONS for form in calls.FORMS if form != "lists" or op == GATHER],
)
def test_no_call_leaves_a_reference_cycle(group, cpu_group, operation, form):
    calls.check_freed_by_counting(operation, cpu_group if form == "numpy" else group, form)


@every_operation
@pytest.mark.parametrize("form", ["plain", "no_grad", "out", "fp8", "batched", "gradients"])
def test_the_flop_counter_counts_the_product(group, operation, form):
    given, flops = arguments(operation, group, FP8 if form == "fp8" else FP32), 2 * M * N * K
    if form == "batched":
        given |= {x: torch.stack([given[x]] * 3) for x in ("a", "b", "residual") if x in given}
        flops *= 3
    if operation == GATHER:
        given, flops = calls.with_two_weights(given), flops * 3 // 2
    expected = call(operation, given)
    if form == "out":
        given["out"] = mapped(torch.zeros_like, expected)
    if form in ("no_grad", "gradients"):
        given = tracked(given)
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(form != "no_grad"):
        results = call(operation, given)
        assert counter.get_total_flops() == flops
        if form == "gradients":  # one product for `a`'s, and one for `b`'s
            calls.backward(results)
            assert counter.get_total_flops() == 3 * flops
    data.assert_same(given.get("out", results), expected)


@every_operation
@pytest.mark.parametrize("form", ["plain", "out", "gradients"])
def test_the_profiler_shows_one_event_for_a_call(group, operation, form):
    given = arguments(operation, group)
    if form == "out":
        given["out"] = call(operation, given)
    given = tracked(given) if form == "gradients" else given
    names = {f"distmm::{name}" for name in OPERATIONS}
    for _ in range(2):  # a first call, and a repeat
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call(operation, given)
        assert [x.name for x in profile.events() if x.name in names] == [f"distmm::{operation}"]


def test_explain_says_why_no_kernel_takes_a_writer():
    x, writer = torch.ones(4, 4), writers.amax_writer(None)
    explanation = distmm.explain(distmm.matmul, x, x, writer=writer)
    assert isinstance(explanation, distmm.Explanation)
    assert explanation.kernel is None and explanation.fallback is True
    reasons = {kernel.__name__: reason for kernel, reason in explanation.declined}
    assert "takes_writer" in reasons["CpuMatmul"] and reasons["CpuMatmul"] in str(explanation)
    with pytest.raises(distmm.DistmmError, match="takes_writer"):
        distmm.matmul(x, x, writer=writer)
