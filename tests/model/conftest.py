import shutil

import pytest

from .compiler import Compiler


@pytest.fixture(scope="session")
def compiler(tmp_path_factory: pytest.TempPathFactory) -> Compiler:
    if not shutil.which("g++"):
        pytest.skip("the model needs g++ 12 or later")
    return Compiler.create(tmp_path_factory.mktemp("model"))
