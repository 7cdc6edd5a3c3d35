// The reductions, each as a protocol: which source is collected, and how.
#pragma once

#include "comm/cell_sum.cuh"
#include "comm/packet_exchange.cuh"
#include "comm/row_norm.cuh"

namespace distmm {

// How a source travels is `WithFlags` or `InPackets`. A fused norm takes only flags.
template <class Source>
using WithFlags = Source;

// With every rank's shard the whole product, these two are an all-reduce in one step.
template <class Wire, class Sum, class Out, int Ranks, template <class> class Sent = WithFlags>
using SumOfShard = ExchangeProtocol<Wire, Ranks, CellSum<Sent<Partials<Wire, Ranks>>, Sum, Out>>;

template <class Wire, class Sum, class Out, int Ranks, class Normed = Out>
using NormOfShard = ExchangeProtocol<Wire, Ranks, RowNorm<Partials<Wire, Ranks>, Sum, Out, Normed>>;

// A reduce-scatter, then a broadcast of each shard.
template <class Wire, class Sum, class Out, int Ranks, template <class> class Sent = WithFlags>
using SumOfAll =
    ExchangeProtocol<Wire, Ranks,
                     TwoSteps<CellSum<Sent<Partials<Wire, Ranks>>, Sum, Out, SumsTo::both>,
                              CellSum<Sent<Sums<Out, Ranks, false>>, Sum, Out>>>;

template <class Wire, class Sum, class Out, int Ranks, class Normed = Out>
using NormOfAll = ExchangeProtocol<Wire, Ranks,
                                   TwoSteps<CellSum<Partials<Wire, Ranks>, Sum, Out, SumsTo::peers>,
                                            RowNorm<Sums<Out, Ranks, true>, Sum, Out, Normed>>>;

}  // namespace distmm
