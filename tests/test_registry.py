import itertools
import sys

import pytest
import torch
from support.launching import run

import distmm
from distmm import Device, register, select
from distmm.registry import register_builtin

pytestmark = pytest.mark.usefixtures("registry")

FIELDS = ("type", "api", "arch", "model")
B200 = Device("gpu", "cuda", "sm_100a", "NVIDIA B200")
H100 = Device("gpu", "cuda", "sm_90a", "NVIDIA H100")


def kernel(name="Kernel"):
    return type(name, (), {})


def test_the_most_specific_match_wins():
    anything, cpu, gpu = (register("op", type=kind)(kernel()) for kind in ("", "cpu", "gpu"))
    blackwell = register("op", type="gpu", api="cuda", arch="sm_100a")(kernel())
    assert select("op", B200) is blackwell
    assert select("op", H100) is gpu
    assert select("op", Device("cpu")) is cpu
    assert select("op", Device("npu")) is anything
    assert select("op", Device()) is anything


def test_the_highest_field_decides_then_the_next():
    """Registered from the weakest up, each of the 16 sets of fields beats all before it."""
    for model, arch, api, kind in itertools.product([False, True], repeat=4):
        chosen = dict(zip(FIELDS, (kind, api, arch, model), strict=True))
        latest = register("op", **{f: getattr(B200, f) for f in FIELDS if chosen[f]})(kernel())
        assert select("op", B200) is latest


def test_a_users_kernel_beats_an_equal_builtin_but_not_a_finer_one():
    builtin = select("matmul", H100)
    assert builtin.__name__ == "HopperMatmul"
    register("matmul", type="gpu", api="cuda")(kernel())
    assert select("matmul", H100) is builtin
    own = register("matmul", type="gpu", api="cuda", arch="sm_90a")(kernel())
    assert select("matmul", H100) is own


@pytest.mark.parametrize("decorator", [register, register_builtin])
def test_a_repeat_names_both_places(decorator):
    line = sys._getframe().f_lineno
    first = decorator("op", type="cpu")(kernel("First"))
    with pytest.raises(distmm.RegistrationError) as caught:
        decorator("op", type="cpu")(kernel("Second"))
    assert f"First at {__file__}:{line + 1} and Second at {__file__}:{line + 3}" in str(
        caught.value
    )
    assert select("op", Device("cpu")) is first


@pytest.mark.parametrize(
    ("device", "matmul", "reduce_scatter"),
    [
        (H100, "HopperMatmul", "HopperReduceScatter"),
        (Device("gpu", "cuda", "sm_80"), "PortableMatmul", "PortableReduceScatter"),
        (Device("cpu"), "CpuMatmul", "CpuReduceScatter"),
    ],
)
def test_the_builtins(device, matmul, reduce_scatter):
    assert select("matmul", device).__name__ == matmul
    assert select("matmul_reduce_scatter", device).__name__ == reduce_scatter


def test_a_call_goes_through_the_registry_and_a_kernel_may_decline():
    square, wide = torch.ones(2, 2), torch.ones(2, 3)
    assert distmm.matmul(square, square)[0, 0] == 2  # leaves a plan that the registration outdates

    @register("matmul", type="cpu")
    class Square:
        @staticmethod
        def declines(call):
            return None if call.m == call.n else f"{call.m} x {call.n} is not square"

        def __init__(self, call):
            self.k = call.k

        def __call__(self, a, b, bias, out):
            out.fill_(-self.k)

    assert distmm.matmul(square, square)[0, 0] == -2
    assert distmm.matmul(square, wide, strict=True)[0, 0] == 2
    choice = distmm.explain(distmm.matmul, square, wide)
    assert choice.declined == ((Square, "2 x 3 is not square"),)
    assert "kernel: CpuMatmul" in str(choice) and "declined: 2 x 3 is not square" in str(choice)


def test_bad_registrations():
    with pytest.raises(TypeError, match="name must be a string"):
        register(kernel())
    with pytest.raises(TypeError, match="arch must be a string"):
        register("op", arch=90)
    with pytest.raises(TypeError, match="decorates a class"):
        register("op")(print)
    with pytest.raises(ValueError, match="no kernel is registered for 'op' on cpu"):
        select("op", Device("cpu"))
    with pytest.raises(TypeError, match=r"distmm\.Device"):
        select("matmul", "cpu")


def with_plugin(folder, source):
    info = folder / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[distmm.kernels]\nnpu = plugin\n")
    (folder / "plugin.py").write_text(source)
    program = "import distmm; print(distmm.select('matmul', distmm.Device('npu')))"
    return run([sys.executable, "-c", program], cwd=folder, check=False)[1]


def test_a_package_registers_through_its_entry_point(tmp_path):
    source = "import distmm\n@distmm.register('matmul', type='npu')\nclass Npu: pass\n"
    assert "plugin.Npu" in with_plugin(tmp_path, source)


def test_a_broken_plugin_is_named(tmp_path):
    assert "RegistrationError: the kernel plug-in 'npu'" in with_plugin(tmp_path, "1 / 0")
