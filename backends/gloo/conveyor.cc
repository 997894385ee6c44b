#include "backends/gloo/conveyor.h"

#include <algorithm>
#include <utility>

#include "common/scope_exit.h"

namespace hvd {
namespace {

std::span<std::byte> cut(std::span<std::byte> bytes, Range range) {
  return bytes.subspan(range.offset, range.size);
}

std::size_t operand_bytes(const Hop& hop) {
  return hop.arrival == Hop::Arrival::kReplaces ? 0 : hop.received.size;
}

}  // namespace

// All ranks begin their hops in one order, and wait only for earlier ones, so none can deadlock.
void Conveyor::run(std::size_t chunks, const Handler& load, const Handler& unload,
                   const Reduction& reduction) {
  if (chunks == 0) return;
  const ScopeExit free_buffers([this] {
    for (Carrier& carrier : carriers_) {
      carrier.incoming.clear();
      carrier.outgoing = {};
    }
  });
  if (carriers_.empty()) carriers_.emplace_back();
  open(carriers_.front(), 0, load);
  const std::size_t hops = carriers_.front().chunk.route.size();
  const std::size_t in_flight = std::min(chunks, hops + 2);
  if (carriers_.size() < in_flight) carriers_.resize(in_flight);

  for (std::size_t tick = 0; tick < chunks + hops; ++tick) {
    if (tick + 1 < chunks) open(carriers_[(tick + 1) % in_flight], tick + 1, load);
    // The newest chunk goes first, since it waits for nothing.
    for (std::size_t hop = tick < chunks ? 0 : tick + 1 - chunks; hop <= std::min(tick, hops);
         ++hop) {
      Carrier& carrier = carriers_[(tick - hop) % in_flight];
      if (hop > 0) end_hop(carrier, hop - 1, reduction);
      hop < hops ? begin_hop(carrier, hop) : unload(carrier.chunk);
    }
  }
}

// Gloo sends only once it knows of the matching receive, so all receives are posted ahead. They
// cannot overwrite bytes that we have yet to send, since the incoming data is computed from those
// bytes.
void Conveyor::open(Carrier& carrier, std::size_t index, const Handler& load) {
  Chunk& chunk = carrier.chunk;
  chunk.index = index;
  load(chunk);
  std::size_t total = 0;
  for (const Hop& hop : chunk.route) total += operand_bytes(hop);
  std::span<std::byte> operands = borrow(carrier.operands, total);
  carrier.operands_used = 0;
  carrier.incoming.clear();
  for (const Hop& hop : chunk.route) {
    const std::size_t apart = operand_bytes(hop);
    const auto room = apart > 0 ? operands.first(apart) : cut(chunk.bytes, hop.received);
    operands = operands.subspan(apart);
    const Lane lane = Lane::of_hop(carrier.incoming.size());
    carrier.incoming.push_back(room.empty() ? Transfer() : mesh_->receive(hop.peer, lane, room));
  }
}

void Conveyor::begin_hop(Carrier& carrier, std::size_t index) {
  const Hop& hop = carrier.chunk.route[index];
  if (hop.sent.size == 0) return;
  carrier.outgoing = mesh_->send(hop.peer, Lane::of_hop(index), cut(carrier.chunk.bytes, hop.sent));
}

void Conveyor::end_hop(Carrier& carrier, std::size_t index, const Reduction& reduction) {
  for (Transfer* transfer : {&carrier.incoming[index], &carrier.outgoing}) {
    if (*transfer) mesh_->await(std::exchange(*transfer, {}));
  }
  const Hop& hop = carrier.chunk.route[index];
  if (operand_bytes(hop) == 0) return;
  hop.reduce_into(cut(carrier.chunk.bytes, hop.received), &carrier.operands[carrier.operands_used],
                  mesh_->group().rank, reduction);
  carrier.operands_used += hop.received.size;
}

}  // namespace hvd
