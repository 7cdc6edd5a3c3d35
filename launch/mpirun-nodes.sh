#!/usr/bin/env bash
# Runs `python ARGUMENTS...` on RANKS ranks of each host. Start it once; the hosts must have this
# python and this folder at the same paths:
#
#   launch/mpirun-nodes.sh first,second 8 -m distmm demo
#
# PYTHON and MPIRUN choose the programs.
set -euo pipefail
. "$(dirname "$0")/common.sh"

[ $# -ge 3 ] && is_count "$2" || usage "HOST,HOST,... RANKS"
IFS=, read -ra hosts <<<"$1"
share_cores "$2"
find_mpirun

if $open_mpi; then
  mpirun+=(--host "${1//,/:$2,}:$2" --map-by "ppr:$2:node" -x OMP_NUM_THREADS)
else
  mpirun+=(-hosts "$1" -ppn "$2")
fi
exec "${mpirun[@]}" -n $((${#hosts[@]} * $2)) "$python" -m mpi4py "${@:3}"
