"""`Operation`, from which an operation's function, operator, `explain` and `prepare` all follow."""

import inspect
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from distmm.comm.group import Group, communicator
from distmm.core import arrays, checks
from distmm.core.arguments import GROUP, Arguments, Array, Option
from distmm.core.prepare import Preparation
from distmm.core.shapes import Shape
from distmm.kernels import select
from distmm.kernels.call import MatmulCall
from distmm.kernels.spec import Bound, KernelSpec

# A call's arguments by name, the defaults too.
Given = dict[str, Any]
# Fills the results from the arguments.
Launch = Callable[[Given, list[Tensor]], None]

_AUTOCAST = (torch.float32, torch.float16, torch.bfloat16)


class Result(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    name: str = "out"
    may_be: str = ""  # an input whose very memory it may be given


class Operation:
    """A subclass describes an operation, and an instance is one checked call, with no tensors.

    The constructor makes the checks, on every path. Its shapes may be symbolic, so it gets only
    the rank and the size of the group.
    """

    name: ClassVar[str]
    arguments: ClassVar[Arguments]  # all but `out`, in the operator's order: add new ones last
    returns: ClassVar[str] = "Tensor"  # in the operator's schema
    gradient: ClassVar[type[Any]]
    # Subclasses for the calls whose options give them other arguments or results; see `resolve`.
    variants: ClassVar[tuple[type["Operation"], ...]] = ()
    suffix: ClassVar[str] = ""  # of a variant's operator
    weight: ClassVar[str] = "b"  # the argument that may be FP8
    reads_out: ClassVar[bool] = False  # if so its operator takes `out` first, and returns nothing

    results: list[Result]
    products: list[Any]  # each `Product` that it computes
    strict = False

    def check_options(self, given: Given) -> None:
        """All that depends on no shape and not on `counts`. Calls of other sizes inherit it."""
        raise NotImplementedError

    def check_shapes(self, given: Given) -> None:
        raise NotImplementedError

    def call(self, group: Any) -> MatmulCall:
        """What the registry finds a kernel for."""
        raise NotImplementedError

    def specs(self, call: Any, strict: bool) -> list[KernelSpec]:
        return [select.specify(call, strict)]

    def bind(self, call: Any, *kernels: Bound) -> Launch:
        """There is a kernel for each of `specs`."""
        raise NotImplementedError

    def smaller(self, given: Given) -> Iterator[Given]:
        """The call at each smaller power of two for M."""
        for m in powers_below(given["a"].shape[-2]):
            yield first_rows(given, m)

    @classmethod
    def resolve(cls, given: Given) -> type["Operation"]:
        """The variant that takes the public function's call. It may adjust the arguments."""
        return cls

    @classmethod
    def outs(cls, given: Given) -> list[Any]:
        """The caller's `out`, as an entry for each result. The last ones may be left out."""
        return [given["out"]]

    @classmethod
    def pack(cls, given: Given, results: list[Any]) -> Any:
        """The results as the function returns them."""
        return results[0]

    @classmethod
    def for_operator(cls, given: Given) -> Given:
        """The arguments as the schema has them. The operator may give further results."""
        return given

    @classmethod
    def narrowed(cls, given: Given, dtype: torch.dtype) -> Given:
        """The arguments as autocast gives them to `torch.addmm`."""
        names = ("a", "b", "bias") if given["out_dtype"] is None else ("a", "b")
        return cast_to(given, names, dtype)

    # The rest is the same for every operation.

    signature: ClassVar[inspect.Signature]
    defaults: ClassVar[Given]
    arrays: ClassVar[dict[str, Array]]
    options: ClassVar[dict[str, Option]]
    frozen: ClassVar[list[tuple[str, Any, Any]]]
    collective: ClassVar[bool]
    lead: ClassVar[str]  # its first array, whose kind and device the others must have
    arrays_and_out_in: ClassVar[Callable[[Given], tuple[Any, ...]]]
    options_in: ClassVar[Callable[[Given], tuple[Any, ...]]]

    def __init__(self, given: Given, rank: int, size: int) -> None:
        self.rank, self.size, given = rank, size, self.converted(given)
        self._options = {name: given[name] for name, x in self.options.items() if not x.freeze}
        self.check_options(given)
        self.check_shapes(given)

    def resized(self, given: Given) -> "Operation":
        """This call with other shapes and counts."""
        if self.collective:
            communicator(given["group"]).check()
        twin = object.__new__(type(self))
        twin.__dict__ = vars(self).copy()
        twin.check_shapes(given | self._options)
        return twin

    @classmethod
    def complete(cls, signature: inspect.Signature) -> None:
        """Work out once what every call needs to know of the arguments."""
        assert {*cls.arguments, "out"} == set(signature.parameters)
        cls.signature = signature
        parameters, kinds = signature.parameters.values(), cls.arguments.items()
        cls.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        cls.arrays = {name: kind for name, kind in kinds if isinstance(kind, Array)}
        cls.options = {name: kind for name, kind in kinds if isinstance(kind, Option)}
        cls.frozen = [(name, x.convert, x.freeze) for name, x in cls.options.items() if x.freeze]
        cls.collective, cls.lead = GROUP in cls.arguments.values(), next(iter(cls.arrays))
        cls.arrays_and_out_in = itemgetter(*cls.arrays, "out")
        cls.options_in = itemgetter(*(name for name, x in cls.options.items() if not x.freeze))

    @classmethod
    def bound(cls, args: Any, kwargs: Given) -> Given:
        return cls.defaults | cls.signature.bind(*args, **kwargs).arguments

    @classmethod
    def converted(cls, given: Given) -> Given:
        found = dict(given)
        for name, kind in cls.options.items():
            if type(given[name]) not in kind.usual:
                found[name] = kind.convert(name, given[name])
        return found

    @classmethod
    def autocast(cls, given: Given) -> Given:
        a = given[cls.lead]
        if given["out"] is not None or given.get("writer") is not None or a.dtype not in _AUTOCAST:
            return given
        if a.device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(a.device.type):
            return given
        return cls.narrowed(given, torch.get_autocast_dtype(a.device.type))

    @classmethod
    def check(cls, given: Given) -> "Operation":
        """Of a call on real tensors."""
        group = given.get("group")
        comm = communicator(group) if cls.collective or group is not None else None
        if comm is not None:
            comm.check()
        checks.check_arrays(cls.arrays, given, comm.device if comm else None)
        checks.check_device(cls.lead, given[cls.lead])
        return cls(given, *((comm.rank, comm.size) if comm else (0, 1)))

    def specify(self, group: Group | None) -> tuple[MatmulCall, list[KernelSpec]]:
        call = self.call(group)
        return call, self.specs(call, communicator(group).settings.strict if group else self.strict)

    def load(self, group: Group | None) -> Launch:
        call, specs = self.specify(group)
        return self.bind(call, *map(KernelSpec.bind, specs))

    preparation: ClassVar[Any] = classmethod(Preparation)  # for `Group`, which can't import it


def cast_to(given: Given, names: tuple[str, ...], dtype: torch.dtype) -> Given:
    """With those of the named arguments' tensors cast that autocast would cast."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype in _AUTOCAST else tensor

    return given | {name: arrays.map_leaves(cast, given[name]) for name in names}


def first_rows(given: Given, m: int) -> Given:
    scale = given["scale_a"]
    scale = None if scale is None or scale.ndim < 2 else scale[..., :m, :]
    return given | {"a": given["a"][..., :m, :], "scale_a": scale}


def powers_below(limit: int) -> list[int]:
    return [1 << power for power in range(max(0, limit - 1).bit_length())]
