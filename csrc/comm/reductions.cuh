// The reductions, each as a protocol: which source is collected, and how.
#pragma once

#include "comm/cell_sum.cuh"
#include "comm/row_norm.cuh"

namespace distmm {

// With every rank's shard the whole product, these two are an all-reduce in one step.
template <class Wire, class Sum, class Out, int Ranks>
using SumOfShard = ExchangeProtocol<Wire, Ranks, CellSum<Partials<Wire, Ranks>, Sum, Out>>;

template <class Wire, class Sum, class Out, int Ranks>
using NormOfShard = ExchangeProtocol<Wire, Ranks, RowNorm<Partials<Wire, Ranks>, Sum, Out>>;

// A reduce-scatter, then a broadcast of each shard.
template <class Wire, class Sum, class Out, int Ranks>
using SumOfAll = ExchangeProtocol<Wire, Ranks,
                                  TwoSteps<CellSum<Partials<Wire, Ranks>, Sum, Out, SumsTo::both>,
                                           CellSum<Sums<Out, Ranks, false>, Sum, Out>>>;

template <class Wire, class Sum, class Out, int Ranks>
using NormOfAll = ExchangeProtocol<Wire, Ranks,
                                   TwoSteps<CellSum<Partials<Wire, Ranks>, Sum, Out, SumsTo::peers>,
                                            RowNorm<Sums<Out, Ranks, true>, Sum, Out>>>;

}  // namespace distmm
