// Programmatic dependent launch: a launch may start before the one before it in its stream has
// ended. sm_90 and later.
#pragma once

#include "base.cuh"

namespace distmm::ptx {

// Each thread calls this before it touches global memory, other than to prefetch. Returns once the
// launch before has ended and its writes can be seen.
DISTMM_DEVICE void wait_for_last_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The next launch may start once every block has said so, if it is of the kind that waits.
DISTMM_DEVICE void allow_next_launch() { asm volatile("griddepcontrol.launch_dependents;"); }

}  // namespace distmm::ptx
