"""The block reducer: scalars, and states that don't commute, in calls back to back."""

from dataclasses import replace

import pytest

from .reductions import check_two_teams, check_whole_block

SIZES = (1, 2, 3, 17, 31, 32, 33, 64, 65, 96, 128, 129, 255, 256, 257, 290, 513, 992, 1023, 1024)


@pytest.mark.parametrize("threads", SIZES)
def test_a_whole_block(compiler, threads):
    for seed in range(2):
        check_whole_block(compiler, threads, seed)


@pytest.mark.parametrize("threads", [7, 100, 1000])
def test_a_gpu_without_redux(compiler, threads):
    check_whole_block(replace(compiler, arch=700), threads, seed=0)


@pytest.mark.parametrize(("first", "second"), [(32, 5), (128, 64), (96, 45), (640, 352)])
def test_two_teams_beside_an_idle_warp(compiler, first, second):
    for seed in range(3):
        check_two_teams(compiler, first, second, seed)
