"""mpi4py with NumPy and CuPy: no torch code, and no address or port."""

import re

import pytest
from support.launching import OPEN_MPI, PROGRAMS, ROOT, launch

ARRAYS = ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)]
EXAMPLE, PROGRAM = ROOT / "examples" / "power_iteration.py", PROGRAMS / "arrays_under_mpi.py"


@pytest.fixture(autouse=True)
def no_address(monkeypatch):
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("arrays", ARRAYS)
def test_every_operation(arrays):
    pytest.importorskip(arrays)
    options = ("-m", "pytest", "-q", "-p", "no:cacheprovider", PROGRAM)
    _, output = launch("mpirun", 4, *options, DISTMM_TEST_ARRAYS=arrays)
    assert len(re.findall(r"\d\d passed", output)) == 4


@pytest.mark.parametrize(("ranks", "dtype"), [(2, "float64"), (3, "complex128")])
@pytest.mark.parametrize("arrays", ARRAYS)
def test_power_iteration_agrees_with_numpy(arrays, ranks, dtype):
    pytest.importorskip(arrays)
    _, output = launch("mpirun", ranks, EXAMPLE, "--dtype", dtype, *["--cpu"] * (arrays == "numpy"))
    assert f"with {arrays} on {ranks} ranks" in output and "agrees with numpy.linalg" in output


@pytest.mark.skipif(not OPEN_MPI, reason="needs Open MPI")
def test_a_long_message_is_sent_before_its_exchange_returns(tmp_path):
    """Where processes can't read each other's memory, a message moves only within MPI's calls."""
    copying = {"OMPI_MCA_btl_vader_single_copy_mechanism": "none"}
    launch("openmpi", 2, PROGRAMS / "long_message.py", tmp_path / "arrived", **copying)
    assert (tmp_path / "arrived").exists()


def test_the_user_writes_no_torch_code():
    assert "torch" not in EXAMPLE.read_text() + PROGRAM.read_text()
