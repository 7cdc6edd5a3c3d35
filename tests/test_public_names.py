"""What programs are written against. A change here may add, but never remove or alter."""

import dataclasses
import inspect
import re
from pathlib import Path

import distmm

LISTED = Path(__file__).with_suffix(".txt")
UNDOCUMENTED = re.compile(
    r"Call\.(signature|network_dtype|by_rows|operation|shape|starts|piece|shard|own_bias|empty"
    r"|flags|comm)"
)


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def lines_of(name, thing):
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from lines_of(f"{name}.{member}", getattr(thing, member))
    elif not inspect.isclass(thing):
        yield name + signature(thing)
    else:
        bases = (base.__name__ for base in thing.__bases__ if not base.__name__.startswith("_"))
        yield f"{name}: {', '.join(bases)}"
        if dataclasses.is_dataclass(thing):
            fields = (field.name for field in dataclasses.fields(thing))
            yield from (f"{name}.{field}" for field in fields if not field.startswith("_"))
        elif not issubclass(thing, (distmm.Group, Exception)):
            yield name + signature(thing)
        for member, value in vars(thing).items():
            if not member.startswith("_") and inspect.isfunction(value):
                yield f"{name}.{member}{signature(value)}"
            elif not member.startswith("_") and isinstance(value, property):
                yield f"{name}.{member}"


def public_lines():
    modules = {"distmm": distmm, "distmm.nn": distmm.nn, "distmm.symm_mem": distmm.symm_mem}
    modules["distmm.transformers"] = distmm.transformers
    lines = (line for name, module in modules.items() for line in lines_of(name, module))
    return [line for line in lines if not UNDOCUMENTED.search(line)]


def test_the_public_names_are_those_listed():
    assert public_lines() == LISTED.read_text().splitlines()
