#!/usr/bin/env bash
# Runs `python ARGUMENTS...` on RANKS ranks of this node, under torchrun:
#
#   launch/torchrun.sh 4 -m distmm demo
#
# PYTHON chooses the interpreter.
set -euo pipefail
. "$(dirname "$0")/common.sh"

[ $# -ge 2 ] && is_count "$1" || usage RANKS
share_cores "$1"

exec "$python" -m torch.distributed.run --nproc-per-node "$1" \
  --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
  --no-python -- "$python" "${@:2}"
