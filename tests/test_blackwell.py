"""Blackwell's host side: its registration, its tiles, and its tensor maps."""

import ctypes
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as cu
from hypothesis import given
from hypothesis import strategies as st

import distmm
from distmm.jit import tensor_map
from distmm.kernels.arch import sm100_tiles as tiles
from distmm.registry import REGISTRY

SIDES = st.integers(1, 20_000)


def test_it_has_every_operation_that_hopper_has():
    operations = {entry.name for entry in REGISTRY.entries() if entry.target.arch == "sm_90a"}
    assert len(operations) >= 2
    for operation in operations:
        kernel = distmm.select(operation, distmm.Device("gpu", "cuda", "sm_100a"))
        assert kernel.__name__.startswith("Blackwell") and kernel.architecture.self_check


@given(st.integers(1, 4), SIDES, SIDES, st.sampled_from([2, 4]), st.integers(1, 160))
def test_the_tile_fits_shared_memory_and_the_sms(batch, m, n, itemsize, sms):
    tile = tiles.choose(batch, m, n, itemsize, sms)
    assert tile.cluster <= sms and tile.rows * tile.cols * itemsize <= tiles.LARGEST_BYTES


def test_large_products_take_a_pair_and_few_rows_a_short_tile():
    assert tiles.choose(1, 8192, 8192, 2, 148)[:3] == (128, 256, 2)
    assert tiles.choose(1, 8192, 8192, 4, 148)[:3] == (128, 128, 2)
    assert tiles.choose(1, 8, 8192, 2, 148)[:3] == (64, 64, 1)


@pytest.mark.parametrize(
    ("version", "rows", "cleared"), [(13010, 511, True), (13010, 512, False), (13020, 8, False)]
)
def test_an_old_drivers_map_of_a_small_tensor_is_repaired(monkeypatch, version, rows, cleared):
    ones = tensor_map.TensorMap(*[2**64 - 1] * 16)
    encoded = SimpleNamespace(getPtr=lambda: ctypes.addressof(ones))
    monkeypatch.setattr(cu, "cuTensorMapEncodeTiled", lambda *_: (0, encoded))
    monkeypatch.setattr(cu, "cuDriverGetVersion", lambda: (0, version))
    words = tensor_map.encode(0, 2, (128, rows, 1), (256, 2**20), 64)
    assert int.from_bytes(bytes(words), "little") == 2**1024 - 1 - (cleared << 85)
