"""The largest singular values of a tall matrix, by block power iteration under MPI.

    launch/mpirun.sh 4 examples/power_iteration.py

Each rank holds some rows of A, in CuPy where there is a GPU and else in NumPy. A step multiplies a
block of vectors by A^H A, which is a sum over the ranks of each one's own product.
"""

import argparse
import sys
from typing import Any

import numpy as np
from mpi4py import MPI

import distmm


def array_module() -> Any:
    try:
        import cupy

        return cupy if cupy.is_available() else np
    except (ImportError, RuntimeError):  # no CuPy, or no driver
        return np


def singular_values(rows: Any, count: int, group: distmm.Group, xp: Any) -> tuple[Any, int]:
    """The `count` largest, and how many steps they took."""
    start = np.random.default_rng(0).normal(size=(rows.shape[1], 2 * count))
    block, adjoint = xp.asarray(start, dtype=rows.dtype), rows.conj().T
    for step in range(1, 1001):
        basis = xp.linalg.qr(block)[0]
        block = distmm.matmul_all_reduce(adjoint, rows @ basis, group)
        squares, vectors = xp.linalg.eigh(basis.conj().T @ block)
        squares, vectors = squares[-count:], vectors[:, -count:]
        residual = xp.linalg.norm(block @ vectors - basis @ vectors * squares) / squares[-1]
        # The sum has the same bits on every rank, so they all stop at the same step.
        if residual < 1e-8:
            return xp.sqrt(squares[::-1]), step
    raise RuntimeError("the iteration didn't converge")


def random_rows(rank: int, count: int, cols: int, dtype: str) -> Any:
    real, imaginary = np.random.default_rng([1, rank]).normal(size=(2, count, cols))
    decay = 1 / np.sqrt(np.arange(1, cols + 1))
    return (real + 1j * imaginary if dtype == "complex128" else real) * decay


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=3001)
    parser.add_argument("--cols", type=int, default=200)
    parser.add_argument("--count", type=int, default=6, help="of singular values")
    parser.add_argument("--dtype", choices=["float64", "complex128"], default="float64")
    parser.add_argument("--cpu", action="store_true", help="use NumPy even beside a GPU")
    options = parser.parse_args()
    comm, xp = MPI.COMM_WORLD, np if options.cpu else array_module()

    with distmm.init(comm, device="cpu" if xp is np else None) as group:
        rows = random_rows(
            comm.rank, group.counts(options.rows)[comm.rank], options.cols, options.dtype
        )
        values, steps = singular_values(xp.asarray(rows), options.count, group, xp)
        found = np.array(values.tolist())

    pieces = comm.gather(rows)
    if pieces is None:
        return 0
    expected = np.linalg.svd(np.concatenate(pieces), compute_uv=False)[: options.count]
    error = np.abs(found / expected - 1).max()
    agrees = error < 1e-12
    print(f"{steps} steps with {xp.__name__} on {comm.size} ranks: {found.round(3)}")
    print(f"{'agrees with' if agrees else 'DIFFERS from'} numpy.linalg: relative error {error:.1e}")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
