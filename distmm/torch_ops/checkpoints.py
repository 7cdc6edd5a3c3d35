"""Recomputes the collectives of a checkpoint within a compiled graph, the same on every rank.

torch can't recompute an operator that has an effect. So they are marked to be saved, and `_repeat`
copies them into the backward pass's chain of effects, by a rule that reads no size. torch then
drops the saved results that nothing reads any more.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from operator import getitem
from typing import Any

import torch
from torch.fx import Node, traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

_RECOMPUTED = (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE, False)
_SETTLED = "distmm_settled"  # marks a collective that a policy saves, or that has its copy


def overrule_policy(mode: Any, operator: Callable[..., Any], *call: Any) -> Any:
    """Has a traced collective saved, and notes whether the checkpoint's policy wanted that."""
    policy, wishes = mode.policy_fn, []

    def save(*args: Any, **kwargs: Any) -> CheckpointPolicy:
        wishes.append(policy(*args, **kwargs))
        return CheckpointPolicy.MUST_SAVE

    mode.policy_fn = save if get_proxy_mode() else policy
    try:
        with _traced() as nodes:
            results = mode.__torch_dispatch__(operator, *call)
    finally:
        mode.policy_fn = policy
    for node in nodes if wishes and wishes[0] not in _RECOMPUTED else ():
        node.meta[_SETTLED] = True
    return results


def save_traced_node() -> None:
    """For a fake kernel. torch 2.11 marks a checkpoint's nodes in this way, with no policy."""
    marks = traceback.get_current_meta()
    if "recompute" in marks:
        marks["recompute"] = CheckpointPolicy.MUST_SAVE


def traced_checkpoint() -> int | None:
    """The number of the checkpoint that the compiler is within, if any."""
    return traceback.get_current_meta().get("ac_graph_id")


@contextmanager
def backward_of(checkpoint: int | None) -> Iterator[None]:
    """Goes around an operator's backward pass."""
    with _traced() as nodes:
        yield
    for node in nodes:
        if node.target is torch.ops.aten.cat.default:  # or the forward pass may save joined weights
            node.meta["partitioner_tag"] = "must_be_in_backward"
        elif checkpoint is not None and _is_collective(node):
            at_the_end = torch.autograd.Variable._execution_engine.queue_callback
            at_the_end(partial(_repeat, checkpoint, node))


def _repeat(checkpoint: int, before: Node) -> None:
    """Recomputes just ahead of the checkpoint's first backward collective. Later calls do nothing.

    Each copy equals its original, so whichever of the two a node reads, only the memory differs.
    """
    graph = before.graph
    if not (originals := _to_repeat(checkpoint, graph)):
        return
    first = node = before  # the first reader since the last effect
    while not (_is_forward(node := node.prev) or _has_effect(node)):
        first = node if originals.keys() & node.all_input_nodes else first
    token = before.all_input_nodes[0]
    first.prepend(token)
    copies: dict[Node, Node] = {}
    for node in originals:
        with graph.inserting_before(first):
            copy = copies[node] = graph.node_copy(node, lambda x: copies.get(x, x))
        copy.meta = {k: v for k, v in node.meta.items() if k not in ("recompute", "ac_graph_id")}
        copy.meta["partitioner_tag"] = "is_backward"
        if _is_collective(node):
            node.meta[_SETTLED] = True
            copy.update_arg(0, token)
        elif node.target is getitem and _is_collective(node.args[0]) and node.args[1] == 0:
            token = copy
        node.replace_all_uses_with(copy, lambda user: user >= first)
    before.update_arg(0, token)


def _to_repeat(checkpoint: int, graph: torch.fx.Graph) -> dict[Node, None]:
    """The checkpoint's collectives and what is recomputed from them, as an ordered set."""
    marked = [n for n in graph.nodes if n.meta.get("ac_graph_id") == checkpoint and _is_forward(n)]
    calls = [node for node in marked if _is_collective(node)]
    if not calls:
        return {}
    # A last reduction is most often just the block's result.
    gathers = calls[-1].args[1] is torch.ops.distmm.all_gather_matmul.default
    node, end = calls[0], marked[-1].next if gathers else calls[-1]
    found: dict[Node, None] = {}
    while node is not end:  # torch 2.11 leaves the nodes of an `autograd.Function` unmarked
        follows = found.keys() & node.all_input_nodes and _is_repeatable(node)
        if follows or (node in calls and _SETTLED not in node.meta):
            found[node] = None
        node = node.next
    return found


def _is_repeatable(node: Node) -> bool:
    """The rest is left to torch: it may communicate, draw random numbers or make a new size."""
    target: Any = node.target
    if target is getitem or getattr(target, "is_view", False):
        return True
    if getattr(target, "namespace", "") not in ("aten", "prims"):
        return False
    if torch.Tag.nondeterministic_seeded in target.tags:  # as attention is, even without dropout
        names = (argument.name for argument in target._schema.arguments)
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        if "scaled_dot_product" not in target.name() or given.get("dropout_p"):
            return False
    wish = node.meta.get("recompute", False)
    return wish in _RECOMPUTED and not node.meta.get("unbacked_bindings")


def _is_forward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_forward"


def _has_effect(node: Node) -> bool:
    return node.target is torch.ops.higher_order.with_effects


def _is_collective(node: Any) -> bool:
    return _has_effect(node) and node.args[1].namespace == "distmm"


@contextmanager
def _traced() -> Iterator[list[Node]]:
    """Afterwards, the list holds the nodes that were added to the graph being traced, if any."""
    mode, nodes = get_proxy_mode(), list[Node]()
    graph = mode.tracer.graph.nodes if mode else ()
    last = next(iter(reversed(graph)), None)
    yield nodes
    nodes += reversed([*takewhile(lambda node: node is not last, reversed(graph))])
