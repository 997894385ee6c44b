#include "backends/tcp/chunk_pipeline.h"

#include <algorithm>
#include <array>
#include <utility>

namespace hvd {
namespace {

using Kind = ChunkedCollective::Kind;

// A tag is a chunk's number and a hop's index.
constexpr std::uint64_t kTagsPerChunk = 128;

// A 10 Gbit/s link carries this fraction of a chunk during the 50 us latency of one step.
constexpr std::size_t kLatenciesPerChunk = 16;

// The links get further chunks while they have less than this many to send.
constexpr std::size_t kChunksOfBacklog = 4;

// Calls visit(result, source, part) for each part of `range` that is contiguous in both.
template <typename Visit>
void for_each_pair(const OutputSpans& results, const InputSpans& sources, Range range,
                   Visit visit) {
  results.for_each(range, [&](std::byte* result, Range outer) {
    sources.for_each(
        {range.offset + outer.offset, outer.size}, [&](const std::byte* source, Range inner) {
          visit(result + inner.offset, source, Range{outer.offset + inner.offset, inner.size});
        });
  });
}

InputSpans as_source(const OutputSpans& spans) { return {spans, {0, spans.size()}}; }

// Puts the ranks' parts in the order in which the schedules need them.
template <typename Byte>
Spans<Byte> arranged(const Spans<Byte>& whole, const Partition& parts, const Arrangement& places) {
  Spans<Byte> spans;
  for (const int rank : places.ranks) spans.add(whole, parts.part(rank));
  return spans;
}

}  // namespace

ChunkPipeline::ChunkPipeline(Mesh& mesh, std::vector<int> peers, std::size_t chunk_bytes)
    : mesh_(&mesh),
      peers_(std::move(peers)),
      chunk_bytes_(chunk_bytes),
      rank_(mesh.group().rank),
      size_(mesh.group().size()) {}

void ChunkPipeline::run(const ChunkedCollective& collective) {
  collective_ = &collective;
  opened_ = 0;
  round_trip_ = {};
  for (const int peer : peers_) {
    round_trip_ = std::max(round_trip_, mesh_->link(peer).first_socket()->round_trip());
  }
  mesh_->wait({.peers = peers_}, [this] { return advance(); });
}

// Does all that needs no I/O. Returns whether the collective is done.
bool ChunkPipeline::advance() {
  const auto needs_more = [this] {
    std::size_t backlog = 0;
    for (const int peer : peers_) backlog += mesh_->link(peer).backlog();
    return open_.empty() || (backlog < kChunksOfBacklog * chunk_bytes_ && open_.size() < lead());
  };
  for (bool has_closed = true; has_closed;) {
    while (may_open() && needs_more()) open_next();
    for (const int peer : peers_) {
      mesh_->link(peer).for_each_unexpected([this](std::uint64_t tag) { expect(tag); });
    }
    for (OpenChunk& open : open_) {
      while (open.hop < open.schedule.size() && end_hop(open)) begin_hop(open);
    }
    has_closed = false;
    for (; !open_.empty() && open_.front().hop == open_.front().schedule.size();
         has_closed = true) {
      open_.pop_front();
    }
    if (has_closed && collective_->on_finished) collective_->on_finished(opened_ - open_.size());
  }
  if (open_.empty()) return opened_ == collective_->chunks && mesh_->is_flushed(peers_, false);
  const OpenChunk& oldest = open_.front();
  mesh_->throw_if_ended(oldest.schedule[oldest.hop].peer, false);
  return false;
}

// How many chunks we open of our own accord: enough to keep a fast link busy during their hops.
// With more, one direction of a slow link can run far ahead, and the other's acknowledgements queue
// behind its data.
std::size_t ChunkPipeline::lead() const {
  constexpr std::size_t kSpare = 2;
  constexpr std::chrono::microseconds kTimeOfChunk{300};  // At about 25 Gbit/s.
  const std::size_t for_each_hop = 1 + round_trip_ / 2 / kTimeOfChunk;
  return kSpare + open_.front().schedule.size() * for_each_hop;
}

// A rank opens a chunk only after it has sent all of the chunk kWindow before. So a fragment that
// we leave waiting is never ahead of one that our oldest chunk needs.
bool ChunkPipeline::may_open() const {
  const std::size_t released =
      collective_->released != nullptr ? collective_->released->load() : collective_->chunks;
  return opened_ < released && open_.size() < kWindow;
}

void ChunkPipeline::open_next() {
  OpenChunk& open = open_.emplace_back();
  open.number = next_number_++;
  plan(open, collective_->chunk_at(opened_++));
  open.arrivals.resize(open.schedule.size());
  begin_hop(open);
}

void ChunkPipeline::plan(OpenChunk& open, Chunk chunk) {
  const SchedulePlanner planner(size_, rank_, opened_ - 1);
  const std::size_t bytes = chunk.output.size();
  switch (collective_->kind) {
    case Kind::kAllreduce:
      open.schedule =
          SchedulePlanner::prefers_doubling(size_, bytes, chunk_bytes_ / kLatenciesPerChunk)
              ? planner.allreduce_by_doubling(bytes)
              : planner.allreduce_by_halving(bytes);
      open.source = std::move(chunk.input);
      open.work = std::move(chunk.output);
      return scale_beforehand(open);
    case Kind::kReducescatter: {
      const Arrangement places(Hypercube(size_), chunk.parts);
      open.schedule = planner.reducescatter(places);
      open.source = arranged(chunk.input, chunk.parts, places);
      open.work = {take_buffer(open.buffer, open.source.size()).data(), open.source.size()};
      open.own_part = places.of_rank[rank_];
      open.output = std::move(chunk.output);
      return scale_beforehand(open);
    }
    case Kind::kAllgather: {
      const Arrangement places(Hypercube(size_), chunk.parts);
      open.schedule = planner.allgather(places);
      copy(chunk.input, {0, chunk.input.size()}, chunk.output, chunk.parts.part(rank_).offset);
      open.work = arranged(chunk.output, chunk.parts, places);
      break;
    }
    case Kind::kBroadcast:
      open.schedule = planner.broadcast(bytes, collective_->root);
      if (rank_ == collective_->root) copy(chunk.input, {0, bytes}, chunk.output, 0);
      open.work = std::move(chunk.output);
      break;
  }
  open.source = as_source(open.work);
}

// A single rank has no hop that could apply the postscale factor, so it applies both factors here.
void ChunkPipeline::scale_beforehand(OpenChunk& open) const {
  const Reduction& reduction = collective_->reduction;
  if (size_ > 1 && reduction.prescale == 1) return;
  for_each_pair(open.work, open.source, {0, open.work.size()},
                [&](std::byte* result, const std::byte* own, Range part) {
                  reduce(result, std::array{own}, part.size,
                         size_ == 1 ? reduction : reduction.without_postscale());
                });
  open.source = as_source(open.work);
}

// Posts the receive for a fragment that has begun to arrive. Memory is taken only now, so on a fast
// link the same few buffers serve every chunk. Data that replaces ours cannot come too early, since
// it is computed from what we had there.
void ChunkPipeline::expect(std::uint64_t tag) {
  const std::uint64_t number = tag / kTagsPerChunk;
  // A later collective's chunk waits, and so does an alltoall, whose tags are the highest.
  if (number >= next_number_ + (collective_->chunks - opened_)) return;
  while (number >= next_number_ && may_open()) open_next();
  if (number >= next_number_) return;
  OpenChunk& open = open_.at(number - (next_number_ - open_.size()));
  const Hop& hop = open.schedule.at(tag % kTagsPerChunk);
  Arrival& arrival = open.arrivals[tag % kTagsPerChunk];
  arrival.transfer.tag = tag;
  if (hop.arrival == Hop::Arrival::kReplaces) {
    arrival.transfer.bytes = {open.work, hop.received};
  } else {
    arrival.transfer.bytes = {take_buffer(arrival.operand, hop.received.size).data(),
                              hop.received.size};
  }
  mesh_->link(hop.peer).receive(arrival.transfer);
}

// Begins the chunk's present hop, or after the last one hands out the result.
void ChunkPipeline::begin_hop(OpenChunk& open) {
  while (open.hop < open.schedule.size() && open.schedule[open.hop].is_empty()) ++open.hop;
  if (open.hop == open.schedule.size()) {
    if (open.own_part.size > 0) {
      unpack(&open.buffer[open.own_part.offset], open.output, {0, open.own_part.size});
    }
    return return_buffer(open.buffer);
  }
  const Hop& hop = open.schedule[open.hop];
  open.send = {open.number * kTagsPerChunk + open.hop, {open.source, hop.sent}};
  if (hop.sent.size > 0) mesh_->link(hop.peer).send(open.send);
}

// Returns false if the present hop has yet to send or receive something.
bool ChunkPipeline::end_hop(OpenChunk& open) {
  const Hop& hop = open.schedule[open.hop];
  Arrival& arrival = open.arrivals[open.hop];
  if (!open.send.is_done() || arrival.transfer.moved < hop.received.size) return false;
  if (hop.arrival != Hop::Arrival::kReplaces) {
    for_each_pair(open.work, open.source, hop.received,
                  [&](std::byte* result, const std::byte* own, Range part) {
                    hop.reduce_into({result, part.size}, own, &arrival.operand[part.offset], rank_,
                                    collective_->reduction);
                  });
    return_buffer(arrival.operand);
  }
  open.source = as_source(open.work);
  ++open.hop;
  return true;
}

std::span<std::byte> ChunkPipeline::take_buffer(Buffer& buffer, std::size_t size) {
  if (!spare_buffers_.empty()) {
    buffer = std::move(spare_buffers_.back());
    spare_buffers_.pop_back();
  }
  return borrow(buffer, size);
}

void ChunkPipeline::return_buffer(Buffer& buffer) {
  if (!buffer.empty()) spare_buffers_.push_back(std::exchange(buffer, {}));
}

}  // namespace hvd
