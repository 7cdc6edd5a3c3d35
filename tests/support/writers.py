"""The example's writer, and small writers made up on the spot."""

import torch

import distmm
from support.launching import ROOT

AMAX_PACKAGE = ROOT / "examples" / "amax_writer"
AMAX_HEADER = AMAX_PACKAGE / "distmm_amax" / "amax_store.cuh"

# A writer with nothing of LocalStore's: it stores by itself, and has every kind of parameter.
PLAIN = """
#pragma once
#include "ptx/convert.cuh"
#include "writers/output_writer.cuh"
#include "parts/offset.cuh"
namespace mine {
using namespace distmm;
struct Plain {
  static constexpr bool needs_sync = false;
  static constexpr int num_peers = 1;
  struct Params {
    bool negate;
    float* __restrict__ to;
    const int* shifts;
    int pitch;
    double factor;
  };
  template <class Stage>
  struct CTiles {
    DISTMM_DEVICE void init() {}
  };
  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>&, Stage& stage,
                                          Coord tile, const Shape& shape, float alpha,
                                          const Params& p) {
    stage.template for_each_fragment<0, Stage::Tile::cols>([&](int row, int col, auto fragment) {
      for (int i = 0; i < fragment.size; ++i) {
        const int r = tile.row + row, c = tile.col + col + i;
        if (r >= shape.m || c >= shape.n) continue;
        const float x = fragment[i] * alpha * float(p.factor) + (p.shifts ? p.shifts[r] : 0);
        p.to[r * p.pitch + c] = (p.negate ? -x : x) + kOffset;
      }
    });
    stage.release();
  }
  // more
};
}
"""


def amax_writer(amax):
    return distmm.Writer(AMAX_HEADER, "amax::AmaxStore", {"amax": amax})


def block_amax(product):
    bands = product.abs().float().split(64, -2)
    rows = [torch.stack([x.amax((-2, -1)) for x in band.split(64, -1)], -1) for band in bands]
    return torch.stack(rows, -2)


def plain_header(folder, offset=0, text=PLAIN):
    """Its offset comes through two includes, each relative to the file that has it."""
    (folder / "parts").mkdir(exist_ok=True)
    (folder / "parts" / "offset.cuh").write_text('#include "value.cuh"\n#include "value.cuh"\n')
    (folder / "parts" / "value.cuh").write_text(
        f'#pragma once\n#include "../plain.cuh"\nconstexpr float kOffset = {offset};\n'
    )
    (folder / "plain.cuh").write_text(text)
    return folder / "plain.cuh"


def plain_params(to, **changes):
    return {"to": to, "shifts": None, "pitch": to.stride(0), "factor": 1, "negate": False} | changes
