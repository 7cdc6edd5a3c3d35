import shutil
from collections import Counter
from dataclasses import replace

import pytest
from support.machine import FULL

from distmm.kernels.arch import ARCHITECTURES

from .compiler import Compiler
from .workloads import PORTABLE


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("every_architecture"):
        architectures = ARCHITECTURES.values()
        metafunc.parametrize("compiler", architectures, ids=lambda f: f.arch, indirect=True)


def pytest_collection_modifyitems(items):
    """Hopper runs every case. The other architectures skip the portable kernel, and take turns."""
    every = 1 if FULL else 4
    seen = Counter()

    def runs(item):
        if not item.get_closest_marker("every_architecture"):
            return True
        params = item.callspec.params
        if params["compiler"] is Compiler.architecture:
            return True
        if params.get("kernel", ...) is PORTABLE:
            return False
        count = seen[item.function, params["compiler"]]
        seen[item.function, params["compiler"]] += 1
        # Shifting by one each round keeps a parameter with four values from always taking one.
        return (count + count // every) % every == 0

    items[:] = filter(runs, items)


@pytest.fixture(scope="session")
def first_compiler(tmp_path_factory: pytest.TempPathFactory) -> Compiler:
    if not shutil.which("g++"):
        pytest.skip("the simulator needs g++ 12 or later")
    return Compiler.create(tmp_path_factory.mktemp("model"))


@pytest.fixture
def compiler(request: pytest.FixtureRequest, first_compiler: Compiler) -> Compiler:
    """For Hopper, unless the test is marked `every_architecture` or names one."""
    return replace(first_compiler, architecture=getattr(request, "param", Compiler.architecture))
