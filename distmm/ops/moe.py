"""`moe` and `moe_all_reduce`."""

from typing import Any

from distmm.comm.group import Group
from distmm.core.operation import Given, Operation
from distmm.ops.moe_gradient import gradient_of
from distmm.ops.moe_layer import ALONE, EXCHANGING, SUMMING, Layer
from distmm.torch_ops.route import defines


class Moe(Layer):
    name, arguments = "moe", ALONE
    gradient = gradient_of(name, "", arguments)

    @classmethod
    def resolve(cls, given: Given) -> type[Operation]:
        return cls if given["group"] is None else Exchanging


class Exchanging(Layer):
    name, suffix, arguments = "moe", "_exchanging", EXCHANGING
    gradient = gradient_of(name, suffix, arguments)


Moe.variants = (Exchanging,)


class MoeAllReduce(Layer):
    name, arguments = "moe_all_reduce", SUMMING
    gradient = gradient_of(name, "", arguments)


@defines(Moe)
def moe(
    x: Any,
    expert_ids: Any,
    expert_weights: Any,
    w_in: Any,
    w_out: Any,
    group: Group | None = None,
    *,
    activation: str = "swiglu",
    max_tokens: int | None = None,
    bias_in: Any = None,
    bias_out: Any = None,
    scale_in: Any = None,
    scale_out: Any = None,
    out: Any = None,
) -> Any:
    """Return, for each of this rank's tokens, the weighted sum of its experts' outputs.

    Expert e gives `activation(x @ w_in[e] + bias_in[e]) @ w_out[e] + bias_out[e]`. The tokens
    travel to their experts' ranks and back, and none is dropped.

    Args:
        x: `[T, H]`: this rank's tokens.
        expert_ids: `[T, k]`, in int32 or int64. Rank r holds the E experts from `r * E` on. A
            negative id is skipped, and one past the last expert makes its token's row NaN.
        expert_weights: `[T, k]`, in any floating-point dtype.
        w_in: `[E, H, 2I]` with the gate first, or `[E, H, I]` if the activation has no gate. Pass
            weights stored `[E, 2I, H]` as `weights.mT`.
        w_out: `[E, I, H]`. Both weights have the dtype of `x`, or are FP8.
        group: Without one, this device holds all the experts.
        activation: Any that `matmul` takes.
        max_tokens: The most tokens that any rank has, which all pass alike. Without it, all ranks
            must have the same number.
        bias_in: `[E, 2I]` or `[E, I]`.
        bias_out: `[E, H]`.
        scale_in: The scales of an FP8 `w_in`, as `grouped_matmul` takes its `scale_b`.
        scale_out: Those of `w_out`.
        out: Takes the result.
    """


@defines(MoeAllReduce)
def moe_all_reduce(
    x: Any,
    expert_ids: Any,
    expert_weights: Any,
    w_in: Any,
    w_out: Any,
    group: Group,
    *,
    first_expert: int = 0,
    activation: str = "swiglu",
    bias_in: Any = None,
    bias_out: Any = None,
    scale_in: Any = None,
    scale_out: Any = None,
    out: Any = None,
) -> Any:
    """Return the sum over the ranks of `moe` on each one's own experts, with the same bits on all.

    Every rank passes the same tokens. It holds the experts from `first_expert` on, or a slice of
    every expert's I, and skips all other ids. The other arguments are those of `moe`. Each rank
    adds its own `bias_out`.
    """
