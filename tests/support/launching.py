"""Starting ranks."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests" / "programs"

UNDER_TORCHRUN = "TORCHELASTIC_RUN_ID" in os.environ
LAUNCHED = UNDER_TORCHRUN or "OMPI_COMM_WORLD_SIZE" in os.environ or "PMI_SIZE" in os.environ

# Debian's name for it, which can stand beside the MPICH wheel.
OPEN_MPI = shutil.which("mpirun.openmpi")


def environment(**extra):
    path = os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    )
    fixed = {"PYTHONPATH": path, "PYTHON": sys.executable, "OMP_NUM_THREADS": "1", "COLUMNS": "160"}
    # torch's store looks up the name of each address. A lost query must not outlast a timeout.
    fixed["RES_OPTIONS"] = "timeout:1 attempts:1"
    return {**os.environ, **fixed, **extra}


def run(command, *, timeout=420, cwd=ROOT, check=True, **extra):
    """Returns the exit status and the output. Leaves no process behind."""
    process = subprocess.Popen(
        [str(part) for part in command],
        cwd=cwd,
        env=environment(**extra),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=timeout)
    except KeyboardInterrupt:  # which doesn't reach another session
        os.killpg(process.pid, signal.SIGTERM)
        raise
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGTERM)  # a launcher passes it on to its ranks
        try:
            output, _ = process.communicate(timeout=40)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = "(it had to be killed)"
        raise AssertionError(f"still running after {timeout} s:\n{output}") from None
    assert not check or process.returncode == 0, output
    return process.returncode, output


def launch(launcher, ranks, *arguments, **options):
    """Runs `python *arguments` on the ranks, through the scripts that users get."""
    if launcher == "openmpi":
        launcher, options = (
            "mpirun",
            {"MPIRUN": OPEN_MPI, "MPI4PY_LIBMPI": "libmpi.so.40", **options},
        )
        options["MPI4PY_MPIABI"] = "openmpi"
    return run([ROOT / "launch" / f"{launcher}.sh", ranks, *arguments], **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def start_unsupervised(ranks, *arguments, **extra):
    """Ranks with no launcher, which would end them all when one dies."""
    job = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=environment(RANK=str(rank), LOCAL_RANK=str(rank), **job, **extra),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(ranks)
    ]
