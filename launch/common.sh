# Shared by the launch scripts.

# usage WORDS: prints how the script is called, and exits.
usage() {
  echo "usage: $0 $1 (SCRIPT | -m MODULE) [ARGUMENTS...]" >&2
  exit 2
}

is_count() { [[ $1 =~ ^[1-9][0-9]*$ ]]; }

# An active environment, else the one that `make` sets up, else the system's.
python=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin/python
[ -z "${VIRTUAL_ENV:-}${CONDA_PREFIX:-}" ] && [ -x "$python" ] || python=python3
python=$(command -v "${PYTHON:-$python}")

# share_cores RANKS: otherwise each rank would start a thread on every core.
share_cores() {
  local cores
  cores=$(nproc)
  export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > $1 ? cores / $1 : 1))}
}

# Sets `mpirun` to the program and its flags, and `open_mpi` to whether it is Open MPI's.
find_mpirun() {
  # The mpich wheel puts its mpirun beside python, and mpi4py prefers that library too.
  local beside
  beside=$(dirname "$python")/mpirun
  [ -x "$beside" ] || beside=mpirun
  mpirun=("${MPIRUN:-$beside}")
  open_mpi=false
  if [[ $("${mpirun[@]}" --version 2>&1) =~ Open\ ?(MPI|RTE) ]]; then
    open_mpi=true
    mpirun+=(--oversubscribe --bind-to none)
    [ "$(id -u)" != 0 ] || mpirun+=(--allow-run-as-root)
  fi
}
