#!/usr/bin/env bash
# Runs `python ARGUMENTS...` on RANKS ranks of this node, under Open MPI or MPICH:
#
#   launch/mpirun.sh 4 -m distmm demo
#
# PYTHON and MPIRUN choose the programs.
set -euo pipefail
. "$(dirname "$0")/common.sh"

[ $# -ge 2 ] && is_count "$1" || usage RANKS
share_cores "$1"
find_mpirun

# With -m mpi4py, an exception on one rank ends them all.
exec "${mpirun[@]}" -n "$1" "$python" -m mpi4py "${@:2}"
