#include "backends/gloo/gloo_backend.h"

#include <algorithm>
#include <array>
#include <utility>

namespace hvd {

Pairwise::Pairwise(Mesh& mesh, const std::vector<int>& nearby, std::size_t chunk_bytes)
    : mesh_(&mesh), is_nearby_(mesh.group().size()), chunk_bytes_(chunk_bytes) {
  for (const int member : nearby) is_nearby_[member] = true;
}

bool Pairwise::connect() {
  if (std::exchange(is_connected_, true)) return false;
  std::vector<int> peers;
  for (int peer = 0; peer < mesh_->group().size(); ++peer) {
    if (!is_nearby_[peer]) peers.push_back(peer);
  }
  mesh_->connect(peers, nullptr);
  return true;
}

void Pairwise::exchange(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                        const Partition& received) {
  const int rank = mesh_->group().rank;
  const int size = mesh_->group().size();
  for (int distance = 1; distance < size; ++distance) {
    const int to = (rank + distance) % size;
    const int from = (rank + size - distance) % size;
    const Range given = is_nearby_[to] ? Range{} : sent.part(to);
    const Range taken = is_nearby_[from] ? Range{} : received.part(from);
    const std::size_t passes = count_passes(std::max(given.size, taken.size), chunk_bytes_);
    for (std::size_t pass = 0; pass < passes; ++pass) {
      const Range outgoing = window(given, pass, chunk_bytes_);
      const Range incoming = window(taken, pass, chunk_bytes_);
      const std::byte* bytes = input.contiguous(outgoing);
      if (bytes == nullptr) {
        pack(input, outgoing, borrow(outbox_, outgoing.size).data());
        bytes = outbox_.data();
      }
      std::byte* room = output.contiguous(incoming);
      if (room == nullptr) room = borrow(inbox_, incoming.size).data();
      mesh_->exchange(to, {bytes, outgoing.size}, from, {room, incoming.size});
      unpack(room, output, incoming);
    }
  }
}

namespace {

// A 10 Gbit/s link carries this fraction of a chunk during the 50 us latency of one step.
constexpr std::size_t kLatenciesPerChunk = 16;
// Shorter transfers get smaller chunks, so that their hops still overlap and ranks take turns.
constexpr std::size_t kFewestChunks = 4;

// Uses the output's own memory if `range` is contiguous there, and otherwise a buffer.
void find_room(Chunk& chunk, const OutputSpans& output, Range range) {
  std::byte* in_place = output.contiguous(range);
  chunk.bytes =
      in_place != nullptr ? std::span(in_place, range.size) : borrow(chunk.buffer, range.size);
}

}  // namespace

GlooBackend::GlooBackend(const Group& group, MergeMessages merge, const InterruptCheck& check,
                         std::size_t chunk_bytes)
    : rank_(group.rank),
      size_(group.size()),
      chunk_bytes_(chunk_bytes),
      mesh_(group),
      rounds_(mesh_, std::move(merge)),
      pairwise_(mesh_, {rank_}, Pairwise::kChunksAtOnce * chunk_bytes),
      pipeline_(mesh_) {
  mesh_.connect(Hypercube::neighbours_in_any_turn(size_, rank_), check);
  // Without this vote, a fast rank could exit while its peer is still connecting.
  group.session->vote(group.name + "/gloo/connected", size_, "", check);
}

void GlooBackend::allreduce(const InputSpans& input, const OutputSpans& output,
                            const Reduction& reduction) {
  const std::size_t stride = stride_for(input.size());
  const bool doubles =
      SchedulePlanner::is_bound_by_latency(size_, input.size(), chunk_bytes_ / kLatenciesPerChunk);
  const auto range_of = [&](const Chunk& chunk) {
    return window({0, input.size()}, chunk.index, stride);
  };
  const auto load = [&](Chunk& chunk) {
    find_room(chunk, output, range_of(chunk));
    pack(input, range_of(chunk), chunk.bytes.data());
    scale_beforehand(chunk, reduction);
    const SchedulePlanner planner = planner_for(chunk);
    chunk.schedule = doubles ? planner.allreduce_by_doubling(chunk.bytes.size())
                             : planner.allreduce_by_halving(chunk.bytes.size());
  };
  const auto unload = [&](Chunk& chunk) { unpack(chunk.bytes.data(), output, range_of(chunk)); };
  pipeline_.run(count_passes(input.size(), stride), load, unload, reduction);
}

void GlooBackend::reducescatter(const InputSpans& input, const Partition& parts,
                                const OutputSpans& output, const Reduction& reduction) {
  const std::size_t stride = stride_per_rank(parts);
  const auto load = [&](Chunk& chunk) {
    const Arrangement places = arrange(parts, chunk.index);
    chunk.bytes = borrow(chunk.buffer, places.blocks.total());
    for (int rank = 0; rank < size_; ++rank) {
      pack(input, window(parts.part(rank), chunk.index, stride),
           chunk.bytes.data() + places.of_rank[rank].offset);
    }
    scale_beforehand(chunk, reduction);
    chunk.schedule = planner_for(chunk).reducescatter(places);
  };
  const auto unload = [&](Chunk& chunk) {
    const Range own = arrange(parts, chunk.index).of_rank[rank_];
    unpack(chunk.bytes.data() + own.offset, output, {chunk.index * stride, own.size});
  };
  pipeline_.run(count_passes(parts.largest(), stride), load, unload, reduction);
}

void GlooBackend::allgather(const InputSpans& input, const OutputSpans& output,
                            const Partition& parts) {
  const std::size_t stride = stride_per_rank(parts);
  const auto load = [&](Chunk& chunk) {
    const Arrangement places = arrange(parts, chunk.index);
    chunk.bytes = borrow(chunk.buffer, places.blocks.total());
    const Range own = places.of_rank[rank_];
    pack(input, {chunk.index * stride, own.size}, chunk.bytes.data() + own.offset);
    chunk.schedule = planner_for(chunk).allgather(places);
  };
  const auto unload = [&](Chunk& chunk) {
    const Arrangement places = arrange(parts, chunk.index);
    for (int rank = 0; rank < size_; ++rank) {
      unpack(chunk.bytes.data() + places.of_rank[rank].offset, output,
             window(parts.part(rank), chunk.index, stride));
    }
  };
  pipeline_.run(count_passes(parts.largest(), stride), load, unload);
}

void GlooBackend::broadcast(const InputSpans& input, const OutputSpans& output, int root) {
  const std::size_t stride = stride_for(output.size());
  const auto range_of = [&](const Chunk& chunk) {
    return window({0, output.size()}, chunk.index, stride);
  };
  const auto load = [&](Chunk& chunk) {
    find_room(chunk, output, range_of(chunk));
    if (rank_ == root) pack(input, range_of(chunk), chunk.bytes.data());
    chunk.schedule = planner_for(chunk).broadcast(chunk.bytes.size(), root);
  };
  const auto unload = [&](Chunk& chunk) { unpack(chunk.bytes.data(), output, range_of(chunk)); };
  pipeline_.run(count_passes(output.size(), stride), load, unload);
}

void GlooBackend::alltoall(const InputSpans& input, const Partition& sent,
                           const OutputSpans& output, const Partition& received) {
  if (pairwise_.connect()) barrier();  // As in the constructor.
  copy(input, sent.part(rank_), output, received.part(rank_).offset);
  pairwise_.exchange(input, sent, output, received);
}

void GlooBackend::barrier() {
  std::byte token{};
  allreduce({&token, 1}, {&token, 1}, {.type = DataType::kUint8});
}

std::size_t GlooBackend::stride_for(std::size_t bytes) const {
  const std::size_t even = count_passes(bytes, kFewestChunks * kCacheLine) * kCacheLine;
  return std::clamp(even, std::max(kCacheLine, whole_lines(chunk_bytes_ / kFewestChunks)),
                    chunk_bytes_);
}

std::size_t GlooBackend::stride_per_rank(const Partition& parts) const {
  return std::max(kCacheLine, whole_lines(stride_for(parts.largest() * size_) / size_));
}

Arrangement GlooBackend::arrange(const Partition& parts, std::size_t pass) const {
  const std::size_t stride = stride_per_rank(parts);
  std::vector<std::size_t> sizes(size_);
  for (int rank = 0; rank < size_; ++rank)
    sizes[rank] = window(parts.part(rank), pass, stride).size;
  return {Hypercube(size_), sizes};
}

// A single rank has no hop that could apply the postscale factor, so it applies both factors here.
void GlooBackend::scale_beforehand(const Chunk& chunk, const Reduction& reduction) const {
  if (size_ > 1 && reduction.prescale == 1) return;
  const std::array<const std::byte*, 1> own{chunk.bytes.data()};
  reduce(chunk.bytes.data(), own, chunk.bytes.size(),
         size_ == 1 ? reduction : reduction.without_postscale());
}

}  // namespace hvd
