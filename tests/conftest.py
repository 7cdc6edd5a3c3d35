import os
import sys
from contextlib import ExitStack

import pytest
import torch
from hypothesis import settings
from support.forcing import forcing
from support.launching import LAUNCHED
from support.machine import DEVICE, HOPPER

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


def pytest_runtest_logreport(report):
    """A failure on one rank ends the job, since the others would wait for it."""
    if LAUNCHED and report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", file=sys.__stderr__, flush=True)
        os._exit(1)


@pytest.fixture
def device():
    return torch.device(DEVICE)


@pytest.fixture
def force():
    """`force(**choices)`, as in support/forcing.py, holds until the next one, or the test ends."""
    with ExitStack() as stack:
        yield lambda **choices: stack.enter_context(forcing(**choices))


@pytest.fixture
def registry():
    """Forgets the test's registrations afterwards."""
    from distmm.registry import REGISTRY

    before = {(e.name, e.target, e.builtin): e for e in REGISTRY.entries()}
    yield REGISTRY
    REGISTRY._entries = before
    REGISTRY.version += 1
