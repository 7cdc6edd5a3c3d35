// A reduction whose slots are filled with packets, for calls that have no arithmetic to hide a
// flag's round trips behind. The slots lie as they do with flags, and are summed by the same code.
#pragma once

#include "comm/exchange.cuh"
#include "comm/packets.cuh"

namespace distmm {

// Sends 16 bytes of rounded values. Low halves travel inverted, so that only all ones would look
// empty. Those are NaN in every dtype of up to 32 bits, and go as the next NaN. A sum keeps no
// NaN's payload anyway.
DISTMM_DEVICE void send_values(void* to, const Bytes16& values) {
  send_packet(to, {greater(~values[0], 1u), values[1], greater(~values[2], 1u), values[3]});
}

// A source of comm/exchange.cuh, in packets. It is `read` that waits, so whole warps call that.
template <class Source>
struct InPackets : Source {
  static_assert(sizeof(typename Source::Element) <= 4);
  static constexpr bool in_packets = true;
  // Few, so that a small call's work is spread over more warps.
  static constexpr int loads_in_flight = 8;

  template <class... Cells>
  DISTMM_DEVICE static bool wait(const Cells&...) {
    return true;
  }

  template <int Count>
  DISTMM_DEVICE static bool read(const Exchange& exchange, BlockState& state, int owner,
                                 const Vectors& from, Bytes16 (&values)[Count]) {
    const auto awaited = [&](int index) -> Awaited {
      const int i = index / Source::slots, slot = index % Source::slots;
      // Every packet's address at once would take half as many registers again as the packets.
      const u8* const first = ptx::opaque_each_time(from.first);
      return {i < from.count, first + u32(from.at(i, slot) - from.first),
              Source::finished ? owner : slot};
    };
    // Further looks would take bandwidth from the block's own arithmetic, which waits for no peer.
    const auto pause = [&] {
      do {
        ptx::sleep(20);
      } while (!state.in_a_hurry());
    };
    const bool landed =
        receive_packets(exchange.call, state, values, awaited, Source::patience, pause);
    DISTMM_UNROLL
    for (Bytes16& packet : values) packet = {~packet[0], packet[1], ~packet[2], packet[3]};
    return landed;
  }

  DISTMM_DEVICE static void send(void* to, const Bytes16& values) { send_values(to, values); }
};

}  // namespace distmm
