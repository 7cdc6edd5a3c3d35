"""The examples' writers, and small writers made up on the spot."""

import runpy
import shutil
import sys
from types import SimpleNamespace

import torch

import distmm
from support import downloads
from support.launching import ROOT, run

AMAX_PACKAGE = ROOT / "examples" / "amax_writer"
AMAX_HEADER = AMAX_PACKAGE / "distmm_amax" / "amax_store.cuh"
FP8_PACKAGE = ROOT / "examples" / "fp8_partials"
BUILT_IN = ROOT / "csrc" / "writers" / "reduce_scatter.cuh"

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

# Each place in a group has its own weight, and the group's place in the product counts too.
NARROW = """
#include "writers/narrow_store.cuh"
namespace mine {
using namespace distmm;
template <class Element, int Factor>
struct Weighted : NarrowStore<Element, Factor> {
  using Base = NarrowStore<Element, Factor>;
  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*,
                                          typename Base::template CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord tile, const Shape&, float alpha,
                                          const typename Base::Params& params) {
    Base::write_narrowed(c_tiles, stage, alpha, params, [&](int row, int col, auto group) {
      float sum = (tile.row + row + 2 * (tile.col + col)) % 7;
      for (int i = 0; i < Factor; ++i) sum += group[i] * (i + 1);
      return sum;
    });
  }
};
template <class Element> using By2 = Weighted<Element, 2>;
template <class Element> using By4 = Weighted<Element, 4>;
}
"""

# Sends float32 less the sender's rank, and keeps the largest of the ranks' values, less its row.
# Each cell's extra is the sender's `tag`, which the owner notes for every vector.
LARGEST = """
#include "comm/peers.cuh"
namespace mine {
using namespace distmm;
template <class Reduction>
struct Largest : PeerWriter<Reduction, float, int> {
  using Base = PeerWriter<Reduction, float, int>;
  struct Params : Base::Params {
    int tag;
    int* tags;  // [m, n]
    int n;
  };
  template <class Stage>
  using CTiles = typename Base::template CTiles<Stage>;
  template <class Stage>
  DISTMM_DEVICE static void write_batched(const ptx::TensorMap*, CTiles<Stage>& c_tiles,
                                          Stage& stage, Coord, const Shape&, float,
                                          const Params& params) {
    Base::put(c_tiles, stage, [&](int, int, auto fragment) {
      for (int i = 0; i < fragment.size; ++i) fragment[i] -= Base::rank(params);
      return fragment;
    });
  }
  template <class Stage>
  DISTMM_DEVICE static void send(const ptx::TensorMap* c_tma_ops, CTiles<Stage>& c_tiles,
                                 Coord tile, const Shape&, bool last, const Params& params) {
    typename Base::template Sender<Stage> sender(c_tiles, tile, last, params);
    sender.store(c_tma_ops, [&](int, int, int& extra) {
      if (ptx::thread_index() % kWarpSize == 5) extra = params.tag;
    });
    sender.flag();
  }
  template <class Stage>
  DISTMM_DEVICE static void collect(CTiles<Stage>& c_tiles, const Params& params) {
    Base::receive(c_tiles, params, [&](const auto& arrival) {
      auto most = arrival.values(0);
      int tags = 0;
      for (int rank = 0; rank < Base::num_peers; ++rank) {
        tags += arrival.extra(rank);
        for (int i = 0; i < most.size; ++i) most[i] = fmaxf(most[i], arrival.values(rank)[i]);
      }
      for (int i = 0; i < most.size; ++i) {
        most[i] -= arrival.at.row;
        const int col = arrival.at.col + i;
        if (col < params.n) params.tags[arrival.at.row * params.n + col] = tags;
      }
      return most;
    });
  }
};
}
"""


def install(package, folder):
    pip = [sys.executable, "-m", "pip", "--quiet", "install", "--target", folder]
    run([*pip, *downloads.build_options(folder / "backend"), package])
    return folder


def fp8_partials(folder=FP8_PACKAGE):
    """The example's module, from the checkout or from where it is installed."""
    return SimpleNamespace(**runpy.run_path(str(folder / "distmm_fp8_partials" / "__init__.py")))


def with_varied_scales(a, b):
    """Each row, and each 128 columns, times its own power of two. Sums stay exact."""
    rows, cols = (torch.arange(size, device=a.device) for size in (a.shape[-2], b.shape[-1]))
    return a * 2.0 ** (rows[:, None] % 13 - 6).to(a), b * 2.0 ** (cols // 128 % 3).to(b)


def built_in_copy(folder):
    return distmm.Writer(shutil.copy(BUILT_IN, folder), "ReduceScatter")


def largest_writer(folder, text=LARGEST, **params):
    (folder / "largest.cuh").write_text(text)
    params = {"tag": 0, "tags": None, "n": 0} | params
    return distmm.Writer(folder / "largest.cuh", "mine::Largest", params)


def largest_of(partials):
    most = torch.stack([x - rank for rank, x in enumerate(partials)]).amax(0)
    return most - torch.arange(most.shape[-2], device=most.device)[:, None]


def narrow_writer(folder, factor):
    (folder / "narrow.cuh").write_text(NARROW)
    return distmm.Writer(folder / "narrow.cuh", f"mine::By{factor}", narrowing=factor)


def narrowed(product, factor):
    """Of `[..., m, n]`, as the kernel sees it."""
    rows, cols = (torch.arange(size, device=product.device) for size in product.shape[-2:])
    groups = (product * (cols % factor + 1)).unflatten(-1, (-1, factor))
    return groups.sum(-1) + (rows[:, None] + 2 * cols[::factor]) % 7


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
