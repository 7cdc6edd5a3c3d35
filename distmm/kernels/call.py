"""What a kernel class is told of a call. docs/kernels.md describes these for their users."""

from dataclasses import dataclass, field
from itertools import accumulate, compress
from pathlib import Path
from typing import Any, TypeVar

import torch

from distmm.comm.communicator import Communicator
from distmm.comm.group import Group, communicator
from distmm.splits import ceil_div

BATCH, ROWS, COLS = range(3)
FP8 = torch.float8_e4m3fn
# The side of a block of FP8 values that share a scale.
SCALE_BLOCK = 128
# Each gated activation, and what it applies to its gate.
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}

Bias = torch.Tensor | None
LATER_FLAGS = ("takes_block_scales", "takes_activation", "takes_accumulate", "takes_quantize")
_FLAGS = ("takes_fp8", "takes_writer", *LATER_FLAGS)
_Call = TypeVar("_Call", bound="MatmulCall")


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """What products and partials of these operands are summed in."""
    return torch.float32 if dtype.itemsize < 4 else dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def default_out_dtype(operands: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if operands == FP8 else operands


def with_batch(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim == 3 else tensor[None]


def outer(strides: tuple[int, ...]) -> tuple[int, ...]:
    """Those of a tensor's batches and rows, whether or not it has a batch dimension."""
    return (0, *strides)[-3:-1]


@dataclass(frozen=True)
class Norm:
    """What follows a reduction. `kind` is "rms" or "layer"."""

    kind: str
    eps: float
    quantize: bool = False


@dataclass(frozen=True)
class BlockScales:
    """Scales change with each 128 of K. One of `scale_b`, in `dtype`, serves `cols` columns."""

    cols: int  # 128 or 1
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class WriterCode:
    """A user's writer, without its parameters."""

    header: Path
    type_name: str
    text: str = field(repr=False)  # of the header and what it includes, when they were read
    members: tuple[str, ...] = ()  # of its `Params`, as the caller names them
    narrowing: int = 1  # how many of the product's columns make one of the result's
    described: bool = True  # whether those two are the caller's word, to be checked


@dataclass(frozen=True, kw_only=True)
class MatmulCall:
    """`out = alpha * a @ b + bias`: `batch` products of m x k by k x n. Only k may be zero."""

    device: torch.device
    batch: int
    m: int
    n: int
    k: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    alpha: float | complex
    has_bias: bool
    batch_invariant: bool
    writer: WriterCode | None = None
    block_scales: BlockScales | None = None
    activation: str | None = None
    keeps_input: bool = False  # of the activation, for the backward pass
    accumulate: bool = False

    @property
    def gated(self) -> bool:
        """If so, n counts the columns of both weights, and the result has half as many."""
        return self.activation in GATED

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.batch, self.m, self.n)

    @property
    def operation(self) -> str:
        return "matmul"

    @property
    def empty(self) -> bool:
        """Whether there is nothing for a kernel to do."""
        return not (self.batch and self.m and self.n)

    @property
    def flags(self) -> list[str]:
        """What a kernel class must set to be offered this call, which older ones don't expect."""
        norm = getattr(self, "norm", None)
        features = self.block_scales, self.activation, self.accumulate, norm and norm.quantize
        return [*compress(_FLAGS, (self.dtype == FP8, self.writer, *features))]


@dataclass(frozen=True, kw_only=True)
class GroupedCall(MatmulCall):
    """Each of `experts` runs of `a`'s rows has its own `b` and bias. Later rows give zeros."""

    experts: int

    @property
    def operation(self) -> str:
        return "grouped_matmul"


@dataclass(frozen=True, kw_only=True)
class OuterCall(MatmulCall):
    """`out[e] = alpha * a[rows].T @ b[rows]` for each of `batch` experts, who share k rows."""

    @property
    def operation(self) -> str:
        return "grouped_outer"


class _OnGroup:
    group: Group
    counts: tuple[int, ...]

    @property
    def comm(self) -> Communicator:
        return communicator(self.group)

    @property
    def starts(self) -> tuple[int, ...]:
        return (0, *accumulate(self.counts[:-1]))


@dataclass(frozen=True, kw_only=True)
class ReduceScatterCall(_OnGroup, MatmulCall):
    """The sum over ranks of such products, of which rank r gets `counts[r]` along `axis`.

    `axis` indexes `shape`. Everything but `device` and `k` is the same on all ranks.
    """

    group: Group
    axis: int
    counts: tuple[int, ...]
    average: bool
    wire_dtype: torch.dtype
    network_dtype: torch.dtype  # of a node's sum, on its way to another node
    signature: str
    norm: Norm | None = None

    @property
    def operation(self) -> str:
        return "matmul_reduce_scatter_norm" if self.norm else "matmul_reduce_scatter"

    def shard_shape(self, rank: int) -> tuple[int, int, int]:
        shape = list(self.shape)
        shape[self.axis] = self.counts[rank]
        return shape[0], shape[1], shape[2]

    def shard(self, product: torch.Tensor, rank: int) -> torch.Tensor:
        """The view of a whole product that the rank owns."""
        return product.narrow(self.axis - 3, self.starts[rank], self.counts[rank])

    def own_bias(self, bias: torch.Tensor | None) -> torch.Tensor | None:
        """The part of the whole bias that goes with this rank's shard."""
        if bias is None or self.axis != COLS:
            return bias
        return self.shard(bias, self.group.rank)

    piece, piece_shape = shard, shard_shape  # released kernel classes may use these names


@dataclass(frozen=True, kw_only=True)
class AllReduceCall(ReduceScatterCall):
    """The same sum, of which every rank gets all. `axis` and `counts` suggest who sums what."""

    @property
    def operation(self) -> str:
        return "matmul_all_reduce_norm" if self.norm else "matmul_all_reduce"


@dataclass(frozen=True, kw_only=True)
class AllGatherCall(_OnGroup, MatmulCall):
    """A product in which rank r has `counts[r]` of each batch's m rows of `a`.

    Only n may be zero. It differs between ranks, as may `out_dtype`, `alpha` and `has_bias`.
    """

    group: Group
    counts: tuple[int, ...]
    by_rows: bool  # else n is zero, and the caller multiplies what is gathered
    signature: str
    # The n of each further weight of a list, for a kernel class that has `_most_weights`.
    _other_widths: tuple[int, ...] = ()
    # Whether a kernel class that `_sends_scales` gets only this rank's rows of `scale_a`.
    _scales_travel: bool = False

    @property
    def operation(self) -> str:
        return "all_gather_matmul"

    @property
    def empty(self) -> bool:
        return not (self.batch and self.m and self.k)


@dataclass(frozen=True, kw_only=True)
class MoeCall(MatmulCall):
    """A private call: a layer of experts, for at most m tokens of n = k values in `out_dtype`.

    `dtype` is the weights', and the bias and the block scales of a `MatmulCall` are those of w_in.
    """

    experts: int  # of this rank
    inner: int
    top_k: int
    first_expert: int | None  # in an all-reduce, which skips the ids that it doesn't hold
    has_bias_out: bool
    block_scales_out: BlockScales | None
    # In a backward pass: which of w_in, w_out, bias_in and bias_out get gradients, and whether
    # those of the two weights are transposed.
    wanted: tuple[bool, ...] | None = None
    transposed: tuple[bool, ...] = ()

    @property
    def operation(self) -> str:
        return "moe"

    @property
    def ranks(self) -> int:
        """That exchange tokens."""
        return 1

    @property
    def rows(self) -> int:
        """The most that this rank's experts can get."""
        return self.ranks * self.m * self.top_k

    @property
    def width(self) -> int:
        """Of w_in."""
        return self.inner * (1 + self.gated)


@dataclass(frozen=True, kw_only=True)
class GroupMoeCall(_OnGroup, MoeCall):
    """All ranks have the same m."""

    group: Group
    signature: str

    @property
    def operation(self) -> str:
        return "moe" if self.first_expert is None else "moe_all_reduce"

    @property
    def ranks(self) -> int:
        return self.group.size if self.first_expert is None else 1


GroupCall = ReduceScatterCall | AllGatherCall | GroupMoeCall


_TILE_ROWS = 128


def typical_experts(call: GroupedCall) -> MatmulCall:
    """The batch that a tile is chosen for. Routing is uneven, so it has more than the mean rows."""
    experts = min(call.experts, call.m)
    m = min(call.m, 4 * call.m // (3 * experts))
    if m > _TILE_ROWS:  # on average, an expert's last tile is half empty
        tiles = call.m / _TILE_ROWS + experts / 2
        experts = min(experts, round(tiles / ceil_div(m, _TILE_ROWS)))
    return changed(call, MatmulCall, batch=experts, m=m)


def made(kind: type[_Call], fields: dict[str, Any], /, **more: Any) -> _Call:
    """As `kind(**fields, **more)`, in a tenth of its time."""
    new = object.__new__(kind)
    object.__setattr__(new, "__dict__", fields | more)
    return new


def changed(call: _Call, kind: type[Any] | None = None, /, **changes: Any) -> _Call:
    """As `dataclasses.replace`. The result may be of another `kind`."""
    fields = (
        {name: getattr(call, name) for name in kind.__dataclass_fields__} if kind else vars(call)
    )
    return made(kind or type(call), fields, **changes)
