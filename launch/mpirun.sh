#!/usr/bin/env bash
# Runs `python ARGUMENTS...` on RANKS ranks of this node, under Open MPI or MPICH:
#
#   launch/mpirun.sh 4 -m distmm demo
#
# PYTHON and MPIRUN choose the programs.
set -euo pipefail
. "$(dirname "$0")/common.sh"

# The mpich wheel puts its mpirun beside python, and mpi4py prefers that library too.
beside=$(dirname "$(command -v "$python")")/mpirun
[ -x "$beside" ] || beside=mpirun
mpirun=${MPIRUN:-$beside}

flags=()
if [[ $("$mpirun" --version 2>&1) =~ Open\ ?(MPI|RTE) ]]; then
  flags=(--oversubscribe --bind-to none)
  [ "$(id -u)" != 0 ] || flags+=(--allow-run-as-root)
fi

# With -m mpi4py, an exception on one rank ends them all.
exec "$mpirun" "${flags[@]}" -n "$ranks" "$python" -m mpi4py "$@"
