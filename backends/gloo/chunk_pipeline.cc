#include "backends/gloo/chunk_pipeline.h"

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
void ChunkPipeline::run(std::size_t chunks, const Handler& load, const Handler& unload,
                        const Reduction& reduction) {
  if (chunks == 0) return;
  const ScopeExit free_buffers([this] {
    for (InFlight& in_flight : in_flight_) {
      in_flight.incoming.clear();
      in_flight.outgoing = {};
    }
  });
  if (in_flight_.empty()) in_flight_.emplace_back();
  open(in_flight_.front(), 0, load);
  const std::size_t hops = in_flight_.front().chunk.schedule.size();
  const std::size_t depth = std::min(chunks, hops + 2);
  if (in_flight_.size() < depth) in_flight_.resize(depth);

  for (std::size_t tick = 0; tick < chunks + hops; ++tick) {
    if (tick + 1 < chunks) open(in_flight_[(tick + 1) % depth], tick + 1, load);
    // The newest chunk goes first, since it waits for nothing.
    for (std::size_t hop = tick < chunks ? 0 : tick + 1 - chunks; hop <= std::min(tick, hops);
         ++hop) {
      InFlight& in_flight = in_flight_[(tick - hop) % depth];
      if (hop > 0) end_hop(in_flight, hop - 1, reduction);
      hop < hops ? begin_hop(in_flight, hop) : unload(in_flight.chunk);
    }
  }
}

// Gloo sends only once it knows of the matching receive, so all receives are posted ahead. They
// cannot overwrite bytes that we have yet to send, since the incoming data is computed from those
// bytes.
void ChunkPipeline::open(InFlight& in_flight, std::size_t index, const Handler& load) {
  Chunk& chunk = in_flight.chunk;
  chunk.index = index;
  load(chunk);
  std::size_t total = 0;
  for (const Hop& hop : chunk.schedule) total += operand_bytes(hop);
  std::span<std::byte> operands = borrow(in_flight.operands, total);
  in_flight.operands_used = 0;
  in_flight.incoming.clear();
  for (const Hop& hop : chunk.schedule) {
    const std::size_t apart = operand_bytes(hop);
    const auto room = apart > 0 ? operands.first(apart) : cut(chunk.bytes, hop.received);
    operands = operands.subspan(apart);
    const Tag tag = Tag::of_hop(in_flight.incoming.size());
    in_flight.incoming.push_back(room.empty() ? Transfer() : mesh_->receive(hop.peer, tag, room));
  }
}

void ChunkPipeline::begin_hop(InFlight& in_flight, std::size_t index) {
  const Hop& hop = in_flight.chunk.schedule[index];
  if (hop.sent.size == 0) return;
  in_flight.outgoing =
      mesh_->send(hop.peer, Tag::of_hop(index), cut(in_flight.chunk.bytes, hop.sent));
}

void ChunkPipeline::end_hop(InFlight& in_flight, std::size_t index, const Reduction& reduction) {
  for (Transfer* transfer : {&in_flight.incoming[index], &in_flight.outgoing}) {
    if (*transfer) mesh_->await(std::exchange(*transfer, {}));
  }
  const Hop& hop = in_flight.chunk.schedule[index];
  if (operand_bytes(hop) == 0) return;
  hop.reduce_into(cut(in_flight.chunk.bytes, hop.received),
                  &in_flight.operands[in_flight.operands_used], mesh_->group().rank, reduction);
  in_flight.operands_used += hop.received.size;
}

}  // namespace hvd
