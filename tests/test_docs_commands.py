"""The documentation's shell commands. Each is checked, and the cheap ones are run too."""

import importlib.util
import json
import os
import pkgutil
import re
import runpy
import sys
from argparse import ArgumentParser
from pathlib import Path
from unittest import mock

import pytest
from support import docs, shell, writers
from support.launching import ROOT, environment, free_port, run
from torch.distributed.run import get_args_parser

from distmm.cli.main import main
from distmm.kernels.arch.gate import GatedArchitecture

READERS_OWN = "job.py"


class ParsedError(Exception):
    """Ends a program once its parser has accepted the arguments."""


def check_parses(program, arguments):
    def parse(parser, *_):
        assert parser.parse_known_args(arguments)[1] == []
        raise ParsedError

    with mock.patch.object(ArgumentParser, "parse_args", parse), pytest.raises(ParsedError):
        program()


def check_python(words):
    match words:
        case ["-m", "distmm", *arguments]:
            check_parses(main, arguments)
        case ["-m", "distmm.kernels.self_check" as module, architecture, gpu]:
            assert importlib.util.find_spec(module) and gpu.isdigit()
            assert issubclass(pkgutil.resolve_name(architecture), GatedArchitecture)
        case ["-m", "pytest", "--with-mpi", path] | [path]:
            assert path == READERS_OWN or (ROOT / path).is_file()
        case [path, *arguments]:
            check_parses(lambda: runpy.run_path(str(ROOT / path), run_name="__main__"), arguments)


def check(words):
    match words:
        case ["distmm", *arguments]:
            check_parses(main, arguments)
        case ["python", *arguments] if arguments:
            check_python(arguments)
        case ["launch/mpirun.sh" | "launch/torchrun.sh" as script, ranks, *arguments]:
            assert os.access(ROOT / script, os.X_OK) and int(ranks) > 0
            check(["python", *arguments])
        case ["torchrun", *arguments]:
            options = get_args_parser().parse_args(arguments)
            start = [] if options.no_python else ["python", "-m"] if options.module else ["python"]
            check([*start, options.training_script, *options.training_script_args])
        case ["sh", "-c", text]:
            (inner,) = shell.commands(text)
            check(inner)
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip", "install", package]:
            folder, extras = re.fullmatch(r"([^\[]+)(?:\[(.*)\])?", package).groups("")
            project = (ROOT / folder / "pyproject.toml").read_text()
            assert all(f"\n{extra} = [" in project for extra in re.findall(r"\w+", extras))
        # The rest are for other projects, so only their form can be checked.
        case ["pip", "install", "torch", "--index-url", index]:
            assert re.fullmatch(r"https://download\.pytorch\.org/whl/cu\d+", index)
        case ["vllm", "serve", *_, "--compilation-config", config]:
            assert "pass_config" in json.loads(config)
        case ["--parallelism.tensor_parallel_degree", degree, *switches]:
            assert degree.isdigit() and all(re.fullmatch(r"--\w+\.\w+", x) for x in switches)
        case _:
            pytest.fail(f"this file has no check for {words}")


@pytest.mark.parametrize("block", shell.blocks(), ids=str)
def test_the_arguments_parse_and_the_files_exist(block, monkeypatch):
    if "gpt2" in block.text:
        pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(writers.FP8_PACKAGE)
    commands = list(shell.commands(block.text))
    assert commands
    for words in commands:
        check(words)


def run_as_typed(text, **settings):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return run(["bash", "-ec", text], PATH=path, **settings)[1]


def test_two_nodes_on_one_machine():
    text = docs.example("nodes.md", "Trying it on one machine", "sh")
    output = run_as_typed(text, PET_MASTER_PORT=free_port())  # the usual one may be taken
    assert "shared memory within a node, gloo between nodes" in output and "PASS" in output


def test_the_error_of_fp8_partials_is_as_published():
    path = os.pathsep.join([str(writers.FP8_PACKAGE), environment()["PYTHONPATH"]])
    text = docs.example("examples/fp8_partials/README.md", "Error", "sh")
    output = run_as_typed(text, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")
    table = re.findall(r"(\d\.\d\d)% \|", (writers.FP8_PACKAGE / "README.md").read_text())
    found = re.findall(r"(\d\.\d\d)%", output)
    assert table and list(map(float, found)) == pytest.approx(list(map(float, table)), rel=0.1)
