#include "backends/tcp/tcp_backend.h"

#include <algorithm>
#include <utility>

#include "backends/tcp/schedule.h"
#include "common/cores.h"

namespace hvd {

Pairwise::Pairwise(Mesh& mesh, const std::vector<int>& nearby, std::size_t streams)
    : mesh_(&mesh), streams_(streams) {
  // Start after our own rank, so that the ranks do not all begin with the same peer.
  const Group& group = mesh.group();
  for (int distance = 1; distance < group.size(); ++distance) {
    const int peer = (group.rank + distance) % group.size();
    if (std::ranges::count(nearby, peer) == 0) peers_.push_back(peer);
  }
}

void Pairwise::connect() {
  if (exchanges_ > 0) return;
  mesh_->connect(peers_, streams_, nullptr);
  // Hear from every peer, or we could exit, and the store with us, while one still connects.
  const auto size = static_cast<std::size_t>(mesh_->group().size());
  std::vector<std::byte> bytes(2 * size);
  Partition one_each;
  while (one_each.total() < size) one_each.add(1);
  exchange({bytes.data(), size}, one_each, {&bytes[size], size}, one_each);
}

void Pairwise::exchange(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                        const Partition& received) {
  const std::uint64_t tag = ~exchanges_++;  // Far from the tags of the chunks.
  std::vector<Send> sends(peers_.size());
  std::vector<Receive> receives(peers_.size());
  std::vector<int> busy;
  for (std::size_t index = 0; index < peers_.size(); ++index) {
    const int peer = peers_[index];
    sends[index] = {tag, {input, sent.part(peer)}};
    receives[index] = {tag, {output, received.part(peer)}};
    if (!sends[index].is_done()) mesh_->link(peer).send(sends[index]);
    if (!receives[index].is_done()) mesh_->link(peer).receive(receives[index]);
    if (!sends[index].is_done() || !receives[index].is_done()) busy.push_back(peer);
  }
  mesh_->wait({.peers = busy}, [&] {
    bool has_all = true;
    for (std::size_t index = 0; index < peers_.size(); ++index) {
      if (receives[index].is_done()) continue;
      mesh_->throw_if_ended(peers_[index], false);
      has_all = false;
    }
    return has_all && mesh_->is_flushed(busy, false);
  });
}

std::size_t stride_for(std::size_t bytes, std::size_t parts, std::size_t chunk_bytes) {
  // Shorter transfers get smaller chunks, so that their hops still overlap and ranks take turns.
  constexpr std::size_t kFewestChunks = 4;
  const std::size_t even = count_passes(bytes * parts, kFewestChunks * kCacheLine) * kCacheLine;
  const std::size_t chunk = std::clamp(even, chunk_bytes / kFewestChunks, chunk_bytes);
  return std::max(kCacheLine, whole_lines(chunk / parts));
}

namespace {

bool has_core_per_rank(const Group& group) {
  const Welcome& welcome = group.session->welcome();
  return std::ranges::count(welcome.host_of_rank,
                            welcome.host_of_rank[group.members[group.rank]]) <= usable_cores();
}

// The same window of every part.
template <typename Byte>
std::pair<Spans<Byte>, Partition> windows_of(const Spans<Byte>& whole, const Partition& parts,
                                             std::size_t index, std::size_t stride) {
  std::pair<Spans<Byte>, Partition> windows;
  for (int part = 0; part < parts.count(); ++part) {
    const Range range = window(parts.part(part), index, stride);
    windows.first.add(whole, range);
    windows.second.add(range.size);
  }
  return windows;
}

template <typename Byte>
Spans<Byte> window_of(const Spans<Byte>& whole, std::size_t index, std::size_t stride) {
  return {whole, window({0, whole.size()}, index, stride)};
}

}  // namespace

TcpBackend::TcpBackend(const Group& group, MergeMessages merge, const InterruptCheck& check,
                       std::size_t chunk_bytes, int rails)
    : chunk_bytes_(chunk_bytes),
      has_own_core_(has_core_per_rank(group)),
      mesh_(group),
      rounds_(mesh_, std::move(merge)),
      pairwise_(mesh_, {group.rank}, count_passes(kStreamsPerHost, group.size())),
      pipeline_(mesh_, Hypercube::neighbours_in_any_turn(group.size(), group.rank), chunk_bytes) {
  publish_address(group);
  // The links of all dimensions are busy at once, though not equally.
  const std::size_t shares = 1 + Hypercube(group.size()).dimensions();
  const std::size_t streams =
      count_passes(2 * kStreamsPerHost, std::max<std::size_t>(shares, 2) * rails);
  mesh_.connect(Hypercube::neighbours_in_any_turn(group.size(), group.rank), streams, check);
  // Without this vote, a fast rank could exit, and the store with it, while others still connect.
  group.session->vote(group.name + "/connected", group.size(), "", check);
}

void TcpBackend::allreduce(const InputSpans& input, const OutputSpans& output,
                           const Reduction& reduction) {
  const std::size_t stride = stride_for(input.size(), 1, chunk_bytes_);
  const auto chunk_at = [&](std::size_t index) {
    return Chunk{window_of(input, index, stride), window_of(output, index, stride)};
  };
  run({ChunkedCollective::Kind::kAllreduce, count_passes(input.size(), stride), chunk_at,
       reduction});
}

void TcpBackend::reducescatter(const InputSpans& input, const Partition& parts,
                               const OutputSpans& output, const Reduction& reduction) {
  const std::size_t stride = stride_for(parts.largest(), parts.count(), chunk_bytes_);
  const auto chunk_at = [&](std::size_t index) {
    auto [windows, sizes] = windows_of(input, parts, index, stride);
    return Chunk{std::move(windows), window_of(output, index, stride), std::move(sizes)};
  };
  run({ChunkedCollective::Kind::kReducescatter, count_passes(parts.largest(), stride), chunk_at,
       reduction});
}

void TcpBackend::allgather(const InputSpans& input, const OutputSpans& output,
                           const Partition& parts) {
  const std::size_t stride = stride_for(parts.largest(), parts.count(), chunk_bytes_);
  const auto chunk_at = [&](std::size_t index) {
    auto [windows, sizes] = windows_of(output, parts, index, stride);
    return Chunk{window_of(input, index, stride), std::move(windows), std::move(sizes)};
  };
  run({ChunkedCollective::Kind::kAllgather, count_passes(parts.largest(), stride), chunk_at});
}

void TcpBackend::broadcast(const InputSpans& input, const OutputSpans& output, int root) {
  const std::size_t stride = stride_for(output.size(), 1, chunk_bytes_);
  const auto chunk_at = [&](std::size_t index) {
    return Chunk{window_of(input, index, stride), window_of(output, index, stride)};
  };
  run({.kind = ChunkedCollective::Kind::kBroadcast,
       .chunks = count_passes(output.size(), stride),
       .chunk_at = chunk_at,
       .root = root});
}

void TcpBackend::alltoall(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                          const Partition& received) {
  const int rank = mesh_.group().rank;
  copy(input, sent.part(rank), output, received.part(rank).offset);
  pairwise_.connect();
  pairwise_.exchange(input, sent, output, received);
}

}  // namespace hvd
