"""A seeded mix of operations, shapes, dtypes, splits, streams and delays, checked exactly.

DISTMM_SOAK_CALLS sets the length, counted over all the ranks of this process.
"""

import gc
import os
import random
import time
from functools import partial

import pytest
import torch
from support import operations
from support.operations import ALL_GATHER, NAMES, REDUCE_SCATTER

CALLS = int(os.environ.get("DISTMM_SOAK_CALLS", "200"))
SHAPES = [(1, 64, 8), (7, 72, 200), (64, 256, 64), (300, 136, 40), (1030, 520, 72), (0, 8, 8)]


@pytest.mark.soak
def test_soak(new_world):
    rng = random.Random(0)
    with new_world() as world:
        on_gpu = world.device.type == "cuda"
        cases = []
        for seed in range(30):
            name, shape = NAMES[seed % len(NAMES)], SHAPES[seed % len(SHAPES)]
            dtype = torch.float32 if seed % 7 == 0 else torch.bfloat16
            options = {} if name == ALL_GATHER else {"op": rng.choice(["sum", "avg"])}
            if name == REDUCE_SCATTER:
                options["scatter_dim"] = rng.randrange(2)
            made = operations.case(world, name, *shape, dtype, seed, **options)
            cases.append((made.call, made.expected()))
        wrong = [torch.zeros((), dtype=torch.int64, device=world.device) for _ in range(world.size)]
        # More streams than hardware queues would put one rank behind another.
        few = on_gpu and world.size < 3
        spare = {group.rank: world.second_stream(group) for group in world.groups if few}

        def step(group, case, delays):
            call, shards = case
            if delays[group.rank] > 0.9:
                torch.cuda._sleep(100_000) if on_gpu else time.sleep(0.001)
            main = torch.cuda.current_stream() if spare and delays[group.rank] < 0.2 else None
            with torch.cuda.stream(spare[group.rank] if main else None):
                result = call(group)
            if main:
                main.wait_stream(spare[group.rank])
                result.record_stream(main)
            wrong[group.rank] += (result != shards[group.rank]).sum()

        def held():
            world.run(lambda group: None)
            gc.collect()  # what earlier tests left
            return world.groups[0].workspace_bytes, torch.cuda.memory_allocated() if on_gpu else 0

        for case in cases:  # loads every kernel while none waits, and grows the workspace
            for group in world.groups:
                wrong[group.rank] += (case[1][group.rank] != case[1][group.rank]).sum()
            if on_gpu:
                torch.cuda._sleep(1)
            for delay in (0.5, 0):
                world.run(partial(step, case=case, delays=[delay] * world.size))
        before = held()
        for _ in range(CALLS // len(world.groups)):
            case, delays = rng.choice(cases), [rng.random() for _ in range(world.size)]
            world.each(partial(step, case=case, delays=delays))
        assert held() == before
        assert [int(count) for count in wrong] == [0] * world.size
