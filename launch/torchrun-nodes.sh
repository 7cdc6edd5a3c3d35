#!/usr/bin/env bash
# Runs `python ARGUMENTS...` on RANKS ranks of this node, as node INDEX of NODES. Start it on each;
# HEAD is the address of node 0:
#
#   launch/torchrun-nodes.sh first 2 0 8 -m distmm demo     # on first
#   launch/torchrun-nodes.sh first 2 1 8 -m distmm demo     # on second
#
# PYTHON chooses the interpreter, and MASTER_PORT the port on node 0.
set -euo pipefail
. "$(dirname "$0")/common.sh"

[ $# -ge 5 ] && is_count "$2" && is_count "$4" || usage "HEAD NODES INDEX RANKS"
share_cores "$4"

exec "$python" -m torch.distributed.run --master-addr "$1" --master-port "${MASTER_PORT:-29500}" \
  --nnodes "$2" --node-rank "$3" --nproc-per-node "$4" --no-python -- "$python" "${@:5}"
