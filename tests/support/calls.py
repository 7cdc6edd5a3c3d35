"""A small call of any operation, by keywords, with every array that it takes."""

import gc
import weakref
from contextlib import contextmanager
from types import FunctionType

import torch
from torch.utils.checkpoint import checkpoint

import distmm
from support import data
from support.thresholds import BF16, FP8, FP32, GATHER, MATMUL, NORMS, SCATTERS

M, N, K = 12, 8, 16
# Of a call, for `check_freed_by_counting`.
FORMS = ("plain", "out", "scales", "autocast", "gradients", "checkpoint", "numpy", "lists")


def array_names(operation, dtype=FP32):
    of_norm = ("weight", "norm_bias", "residual") * (operation in NORMS)
    return ("a", "b", "bias", *of_norm, *("scale_a", "scale_b") * (dtype == FP8))


def arguments(operation, group, dtype=FP32, m=M, k=K):
    """`m` is the rows of this rank's `a`. The operands' values are the rank's own."""
    rank = group.rank
    result = BF16 if dtype == FP8 else dtype
    rows = group.counts(m)[rank] if operation in SCATTERS else m
    forms = {
        "a": ((m, k), dtype, 10 + rank),
        "b": ((k, N), dtype, 20 + rank),
        "bias": ((N,), result, 1),
        "weight": ((N,), result, 2),
        "norm_bias": ((N,), result, 3),
        "residual": ((rows, N), result, 4),
        "scale_a": ((m, 1), FP32, 5),
        "scale_b": ((1, N), FP32, 6),
    }
    given = {x: data.integers(*forms[x]).to(group.device) for x in array_names(operation, dtype)}
    return given if operation == MATMUL else given | {"group": group}


def with_two_weights(given):
    """For a gather."""
    lists = (name for name in ("b", "bias", "scale_b") if name in given)
    return given | {name: [given[name], given[name][..., : N // 2].clone()] for name in lists}


def mapped(function, tree, kind=torch.Tensor):
    """With `function` applied to each tensor."""
    if isinstance(tree, dict):
        return {name: mapped(function, branch, kind) for name, branch in tree.items()}
    if isinstance(tree, (list, tuple)):
        return type(tree)(mapped(function, branch, kind) for branch in tree)
    return function(tree) if isinstance(tree, kind) else tree


def tensors(tree):
    found = []
    mapped(found.append, tree)
    return found


def tracked(given):
    """With gradients for every tensor that can have them."""

    def track(x):
        can = x.dtype != FP8 and (x.is_floating_point() or x.is_complex())
        return x.detach().requires_grad_(can)

    return mapped(track, given)


def call(operation, given):
    return getattr(distmm, operation)(**given)


def call_operator(operation, given):
    given = dict(given)
    if "group" in given:
        given["group_name"] = given.pop("group").name
    if operation == GATHER:
        given |= {name: [given[name]] for name in ("b", "bias", "scale_b") if name in given}
    return getattr(torch.ops.distmm, operation)(**given)


def backward(results):
    torch.autograd.backward(tensors(results), [torch.ones_like(x) for x in tensors(results)])


@contextmanager
def no_cycles(but_torchs):
    """Fails if the block leaves anything that only the garbage collector can free.

    Torch's checkpoint and autograd leave closures of their own, which hold no tensor.
    """

    def counts(x):
        module = x.__module__ if isinstance(x, FunctionType) else type(x).__module__
        return not but_torchs or isinstance(x, torch.Tensor) or str(module).startswith("distmm")

    enabled = gc.isenabled()
    gc.disable()
    gc.freeze()  # what came before is neither counted nor searched
    try:
        yield
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        left = {getattr(x, "__qualname__", type(x).__qualname__) for x in gc.garbage if counts(x)}
        assert not left, f"in reference cycles: {left}"
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()
        if enabled:
            gc.enable()


def check_freed_by_counting(operation, group, form):
    """The first call of a shape, and its repeat. An earlier one does what torch does only once."""

    def make_call(m):
        given = arguments(operation, group, FP8 if form == "scales" else FP32, m)
        if form == "lists":
            given = with_two_weights(given)
        elif form == "out":
            given["out"] = mapped(torch.empty_like, call(operation, given))
        elif form in ("gradients", "checkpoint"):
            given = tracked(given)
        elif form == "numpy":
            given = mapped(torch.Tensor.numpy, given)
        if form == "checkpoint":
            results = checkpoint(
                lambda a: call(operation, given | {"a": a * 2}), given["a"], use_reentrant=False
            )
        else:
            with torch.autocast(group.device.type, BF16, enabled=form == "autocast"):
                results = call(operation, given)
        if form in ("gradients", "checkpoint"):
            backward(results)
        references = []
        arrays = [{name: x for name, x in given.items() if name != "group"}, results]
        mapped(lambda x: references.append(weakref.ref(x)), arrays, type(given["a"]))
        return references

    # `matmul` has no group, so a size that is to be new to it must be no other test's.
    m = 201 + 2 * FORMS.index(form)
    make_call(m)
    for _ in range(2):
        with no_cycles(but_torchs=form in ("gradients", "checkpoint")):
            references = make_call(m + 1)
            kept = sum(reference() is not None for reference in references)
            assert references and not kept, f"{kept} of the call's arrays outlive it"
