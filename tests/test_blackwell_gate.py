"""The check that Blackwell's kernel must pass before its first use."""

import stat
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support import gated_hopper
from support.data import assert_same, integers
from support.launching import PROGRAMS, start_unsupervised

import distmm
from distmm.jit import driver
from distmm.kernels import select
from distmm.kernels.arch import gate
from distmm.kernels.arch.register import register_architecture
from distmm.kernels.arch.sm100 import Blackwell

GPU = torch.device("cuda", 0)
CALL = distmm.MatmulCall(
    **{"device": GPU, "batch": 1, "m": 8, "n": 8, "k": 8, "alpha": 1.0, "has_bias": False},
    **{"dtype": torch.bfloat16, "out_dtype": torch.bfloat16, "batch_invariant": False},
)
WRONG = f"print('a case'); print('it is wrong'); exit({gate.KERNEL_FAILED})"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A GPU in name only, whose check is the program `child`."""
    log = tmp_path / "runs"
    log.touch()
    state = SimpleNamespace(model="B200", driver=13000, child="", cache=tmp_path / "cache")
    state.runs = lambda: len(log.read_text())

    def command(architecture, index):
        start = f"import os, signal, time; print(end='x', file=open({str(log)!r}, 'a'), flush=True)"
        return [sys.executable, "-c", f"{start}; {state.child}"]

    monkeypatch.setenv("DISTMM_CACHE_DIR", str(state.cache))
    monkeypatch.setattr(driver, "gpu", lambda i: SimpleNamespace(index=i, model=state.model))
    monkeypatch.setattr(driver, "version", lambda: state.driver)
    monkeypatch.setattr(gate, "_command", command)
    return state


def in_a_new_process():
    return Blackwell().self_check(GPU)


def test_a_pass_is_remembered_privately(machine):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Blackwell().declines(CALL) is None and Blackwell().declines(CALL) is None
    assert machine.runs() == 1
    for path in (machine.cache, *machine.cache.iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


@pytest.mark.parametrize(
    ("child", "reason", "runs"),
    [
        (WRONG, "B200: it is wrong. Please report", 1),
        ("print('a case', flush=True); signal.raise_signal(signal.SIGALRM)", "a case hung for", 1),
        ("raise MemoryError('no room')", "couldn't run (status 1; MemoryError: no room)", 2),
        ("os.kill(os.getpid(), signal.SIGKILL)", "couldn't run (status -9; no output)", 2),
    ],
    ids=["wrong", "hung", "no memory", "killed"],
)
def test_only_the_kernels_own_failure_is_remembered(machine, child, reason, runs):
    machine.child = child
    assert reason in in_a_new_process() and reason in in_a_new_process()
    assert machine.runs() == runs


def test_the_child_has_a_time_limit(machine, monkeypatch):
    monkeypatch.setattr(gate, "CHILD_SECONDS", 0.3)
    machine.child = "time.sleep(30)"
    assert "didn't finish within 0.3 s" in in_a_new_process()
    assert not list(machine.cache.glob("*.json"))


def test_another_gpu_driver_or_source_is_checked_again(machine, monkeypatch):
    changes = [
        (machine, "model", "GB200"),
        (machine, "driver", 13010),
        (gate.nvrtc, "version", lambda: (99, 0)),
        (gate.cache, "digest_of", lambda *_: "edited"),
    ]
    in_a_new_process()
    for runs, change in enumerate(changes, 2):
        monkeypatch.setattr(*change)
        in_a_new_process()
        assert machine.runs() == runs


@pytest.mark.parametrize("damage", ["", "[]", "{}", '{"failure": false}', '{"failure": ""}'])
def test_a_damaged_record_is_no_pass(machine, damage):
    in_a_new_process()
    (record,) = machine.cache.glob("*.json")
    record.write_text(damage)
    machine.child = WRONG
    assert "it is wrong" in in_a_new_process()


def test_the_check_needs_no_cache(machine):
    machine.cache.touch()  # not a directory
    assert in_a_new_process() is None
    machine.child = WRONG
    assert "it is wrong" in in_a_new_process()


def test_ranks_that_start_together_share_one_check(machine):
    machine.child = "time.sleep(0.3)"
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: in_a_new_process(), range(4))) == [None] * 4
    assert machine.runs() == 1


def test_a_matmul_without_a_group_is_gated_with_one_warning(machine, monkeypatch):
    machine.child = WRONG
    b200 = distmm.Device("gpu", "cuda", "sm_100a")
    monkeypatch.setattr(distmm.select("matmul", b200), "architecture", Blackwell())
    monkeypatch.setattr(select, "describe", lambda device: b200)
    with pytest.warns(RuntimeWarning, match="it is wrong.*`distmm info`") as caught:
        first, second = (select.explain(CALL) for _ in range(2))
    assert len(caught) == 1 and first == second
    assert first.fallback and first.kernel.__name__ == "PortableMatmul"
    assert "BlackwellMatmul declined: the Blackwell kernel didn't pass" in str(first)


def test_if_one_rank_fails_all_take_the_portable_kernel(tmp_path):
    program = PROGRAMS / "one_rank_fails_its_check.py"
    ranks = start_unsupervised(2, program, DISTMM_CACHE_DIR=str(tmp_path))
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for output in outputs:
        assert "kernel: PortableReduceScatter (a fallback)" in output, output
        assert "BlackwellReduceScatter declined: on rank 1, the Blackwell kernel" in output
    assert [output.count("RuntimeWarning") for output in outputs] == [1, 0]


@pytest.mark.gpu
def test_the_gate_on_hopper(registry, monkeypatch, tmp_path):
    monkeypatch.setenv("DISTMM_CACHE_DIR", str(tmp_path))
    architectures = [gated_hopper.Sound(), gated_hopper.Forgetful(), gated_hopper.Stalling()]
    with ThreadPoolExecutor(3) as pool:
        sound, forgetful, stalling = pool.map(
            lambda architecture: architecture.self_check(GPU), architectures
        )
    assert sound is None
    assert "differ from cuBLAS's" in forgetful
    assert "hung for 2 s" in stalling

    # As another process would: from the record, and with the GPU still in working order.
    monkeypatch.setattr(gate, "_run_child", None)
    registry._entries = {key: e for key, e in registry._entries.items() if not e.target.arch}
    register_architecture(gated_hopper.Forgetful())
    a, b = (integers((256, 256), torch.float16, seed).to(GPU) for seed in range(2))
    with pytest.warns(RuntimeWarning, match="self-check") as caught, distmm.init() as group:
        assert_same(distmm.matmul_reduce_scatter(a, b, group), a @ b)
        assert_same(distmm.matmul(a, b), a @ b)
        assert "differ from cuBLAS's" in str(distmm.explain(distmm.matmul, a, b))
    assert sum("self-check" in str(warning.message) for warning in caught) == 1
