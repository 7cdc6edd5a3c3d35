import shutil
from dataclasses import replace

import pytest

from distmm.kernels.families import FAMILIES

from .compiler import Compiler
from .workloads import PORTABLE


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("every_family"):
        families = FAMILIES.values()
        metafunc.parametrize("compiler", families, ids=lambda f: f.arch, indirect=True)


def pytest_collection_modifyitems(items):
    """The portable kernel is the same whatever the family, so it runs with the first alone."""

    def repeats(item):
        params = getattr(item, "callspec", None) and item.callspec.params
        if not params or not item.get_closest_marker("every_family"):
            return False
        return params["compiler"] is not Compiler.family and params.get("kernel", 0) is PORTABLE

    items[:] = [item for item in items if not repeats(item)]


@pytest.fixture(scope="session")
def first_compiler(tmp_path_factory: pytest.TempPathFactory) -> Compiler:
    if not shutil.which("g++"):
        pytest.skip("the model needs g++ 12 or later")
    return Compiler.create(tmp_path_factory.mktemp("model"))


@pytest.fixture
def compiler(request: pytest.FixtureRequest, first_compiler: Compiler) -> Compiler:
    """For Hopper, unless the test is marked `every_family` or names one."""
    return replace(first_compiler, family=getattr(request, "param", Compiler.family))
