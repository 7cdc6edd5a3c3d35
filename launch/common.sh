# Shared by the launch scripts: takes RANKS off the arguments, and finds python.

if [ $# -lt 2 ] || ! [[ $1 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 RANKS (SCRIPT | -m MODULE) [ARGUMENTS...]" >&2
  exit 2
fi
ranks=$1
shift

# An active environment, else the one that `make` sets up, else the system's.
python=$(dirname "$0")/../.venv/bin/python
[ -z "${VIRTUAL_ENV:-}${CONDA_PREFIX:-}" ] && [ -x "$python" ] || python=python3
python=${PYTHON:-$python}

# Otherwise each rank would start a thread on every core.
cores=$(nproc)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > ranks ? cores / ranks : 1))}
