"""What tests must fetch. Each skips where the network is missing, and for no other reason."""

import importlib.util
import os
import ssl
import sys
import urllib.error
import urllib.request
from functools import cache

import pytest

from support.launching import run

GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SECONDS = 10


@cache
def _unreachable(url):
    """Why nothing answers there, or None. A refusal or a bad certificate is an answer."""
    try:
        urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=_SECONDS).close()
    except urllib.error.HTTPError:
        return None
    except urllib.error.URLError as error:
        lost = isinstance(error.reason, OSError) and not isinstance(error.reason, ssl.SSLError)
        return str(error.reason) if lost else None
    except TimeoutError as error:
        return str(error)
    return None


def gpt2():
    return _model(GPT2, "DISTMM_TEST_GPT2")


def smollm():
    return _model(SMOLLM, "DISTMM_TEST_SMOLLM")


def _model(name, variable):
    """Its name or folder, and the environment in which to load it."""
    if folder := os.environ.get(variable):
        return folder, {}
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "on", "yes"):
        reason = "HF_HUB_OFFLINE is set"
    elif not (reason := _unreachable(f"{hub}/{name}/resolve/main/config.json")):
        return name, {}
    if not _in_the_hubs_cache(name, "config.json", "model.safetensors", "tokenizer.json"):
        pytest.skip(f"needs {name} from {hub} ({reason}), or a folder in {variable}")
    return name, {"HF_HUB_OFFLINE": "1"}  # else each file costs several retries


def _in_the_hubs_cache(model, *files):
    if not importlib.util.find_spec("huggingface_hub"):
        return False
    from huggingface_hub import try_to_load_from_cache

    return all(isinstance(try_to_load_from_cache(model, name), str) for name in files)


def build_options(folder):
    """pip's options for building a package of this repository, with none of its dependencies.

    Where the build backend is installed that needs no index. Otherwise it is fetched into `folder`.
    """
    if importlib.util.find_spec("hatchling"):
        return ["--no-deps", "--no-index", "--no-build-isolation"]
    # Only when verbose does pip tell an index that it can't reach from one that lacks the package.
    quickly = ["-vv", "--retries", 0, "--timeout", _SECONDS]
    fetch = [sys.executable, "-m", "pip", "download", *quickly, "--dest", folder, "hatchling"]
    status, output = run(fetch, check=False)
    lost = [line for line in output.splitlines() if "connection error" in line]
    if status != 0 and lost:
        pytest.skip(f"needs hatchling, which isn't installed, from a package index: {lost[0][:90]}")
    assert status == 0, output
    return ["--no-deps", "--no-index", "--find-links", folder]
