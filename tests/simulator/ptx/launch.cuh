#pragma once

#include "ptx/base.cuh"

namespace distmm::ptx {

DISTMM_DEVICE void wait_for_last_launch() { model::wait_for_last_launch(); }
DISTMM_DEVICE void allow_next_launch() {}

}  // namespace distmm::ptx
