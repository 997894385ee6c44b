#include "backends/composed/composed_backend.h"

#include <fmt/core.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

namespace hvd {
namespace {

// One core limits a TCP stream to well below a fast link's rate, but each rail costs a Gloo thread.
constexpr int kMaxRails = 4;

}  // namespace

Topology::Topology(const Group& group) : rank_(group.rank), rails_(kMaxRails) {
  std::unordered_map<int, int> index_of_host;
  for (int member = 0; member < group.size(); ++member) {
    const int host = group.session->welcome().host_of_rank[group.members[member]];
    const auto [entry, is_new] = index_of_host.emplace(host, static_cast<int>(hosts_.size()));
    if (is_new) hosts_.emplace_back();
    hosts_[entry->second].push_back(member);
    host_of_.push_back(entry->second);
  }
  local_rank_ = local_rank_of(rank_);
  for (const auto& members : hosts_) rails_ = std::min(rails_, static_cast<int>(members.size()));
}

int Topology::local_rank_of(int member) const {
  const std::vector<int>& members = hosts_[host_of(member)];
  return static_cast<int>(std::find(members.begin(), members.end(), member) - members.begin());
}

Group Topology::host_group(const Group& group) const {
  return group.subgroup(fmt::format("host{}", host()), nearby());
}

Group Topology::rail_group(const Group& group) const {
  std::vector<int> rail;
  rail.reserve(hosts_.size());
  for (const auto& members : hosts_) rail.push_back(members[local_rank_]);
  return group.subgroup(fmt::format("lane{}", local_rank_), rail);
}

namespace {

// A rail with a smaller share would add packets and save no time.
constexpr std::size_t kChunksPerSmallestShare = 16;

std::unique_ptr<GlooBackend> connect_lane(const Group& group, const Topology& topology,
                                          const MergeMessages& merge, const InterruptCheck& check) {
  if (topology.local_rank() >= topology.rails()) return nullptr;
  return std::make_unique<GlooBackend>(topology.rail_group(group), merge, check);
}

InputSpans as_input(std::span<std::byte> bytes) { return {bytes.data(), bytes.size()}; }
OutputSpans as_output(std::span<std::byte> bytes) { return {bytes.data(), bytes.size()}; }

// Selects some members' parts of a buffer, as one sequence of bytes.
template <typename Byte>
struct Selection {
  Selection(const Spans<Byte>& whole, const Partition& parts, const std::vector<int>& members) {
    for (const int member : members) {
      spans.add(whole, parts.part(member));
      sizes.add(parts.part(member).size);
    }
  }

  Spans<Byte> spans;
  Partition sizes;
};

}  // namespace

ComposedBackend::ComposedBackend(const Group& group, std::unique_ptr<ShmBackend> host,
                                 const MergeMessages& merge, const InterruptCheck& check,
                                 std::size_t chunk_bytes)
    : topology_(group),
      chunk_bytes_(chunk_bytes),
      host_(std::move(host)),
      rail_(connect_lane(group, topology_, merge, check)),
      direct_(group),
      pairwise_(direct_, topology_.nearby(), Pairwise::kChunksAtOnce * GlooBackend::kChunkBytes),
      rounds_(host_->rounds(), is_leader() ? &rail_->rounds() : nullptr,
              topology_.nearby().size() == 1, side_, merge) {
  // Without this vote a fast rank could exit, and the server with it, while another rail is still
  // connecting.
  group.session->vote(group.name + "/composed/connected", group.size(), "", check);
}

// While chunk n crosses the network, the host shares chunk n - 1 and then reduces chunk n + 1.
void ComposedBackend::allreduce(const InputSpans& input, const OutputSpans& output,
                                const Reduction& reduction) {
  // The number of hops grows with the hosts, and only a larger chunk can hide their latency.
  const int depth = std::max(1, Hypercube(static_cast<int>(topology_.hosts().size())).dimensions());
  const std::size_t stride = chunk_bytes_ * topology_.rails() * depth;
  const std::size_t count = count_passes(input.size(), stride);
  const auto prepare = [&](std::size_t index) {
    reduce_within_host(input, window({0, input.size()}, index, stride), reduction,
                       chunks_[index % 2]);
  };
  const auto share = [&](std::size_t index) {
    const Chunk& chunk = chunks_[index % 2];
    host_->allgather(as_input(chunk.own_share), {output, chunk.range}, chunk.shares);
  };
  if (count == 0) return;
  prepare(0);
  for (std::size_t index = 0; index < count; ++index) {
    const std::span<std::byte> crossing = chunks_[index % 2].own_share;
    const auto between_hosts = [&] {
      rail_->allreduce(as_input(crossing), as_output(crossing), reduction.without_prescale());
    };
    const auto within_host = [&] {
      if (index > 0) share(index - 1);
      if (index + 1 < count) prepare(index + 1);
    };
    if (crossing.empty()) {
      within_host();
    } else if (count == 1) {
      between_hosts();
    } else {
      side_.run_both(between_hosts, within_host);
    }
  }
  share(count - 1);
}

void ComposedBackend::reduce_within_host(const InputSpans& input, Range range,
                                         const Reduction& reduction, Chunk& chunk) {
  const std::size_t worthwhile = range.size * kChunksPerSmallestShare / chunk_bytes_;
  const auto rails = static_cast<int>(std::clamp<std::size_t>(worthwhile, 1, topology_.rails()));
  chunk.range = range;
  chunk.shares = share_out(range.size, rails);
  chunk.own_share = borrow(chunk.buffer, chunk.shares.part(topology_.local_rank()).size);
  host_->reducescatter({input, range}, chunk.shares, as_output(chunk.own_share),
                       reduction.without_postscale());
}

// The leader gets the host's sum, reduce-scatters it between hosts, and distributes its ranks'
// parts.
void ComposedBackend::reducescatter(const InputSpans& input, const Partition& parts,
                                    const OutputSpans& output, const Reduction& reduction) {
  const std::size_t stride =
      std::max(kCacheLine, whole_lines(chunk_bytes_ / direct_.group().size()));
  const std::size_t passes = count_passes(parts.largest(), stride);
  for (std::size_t pass = 0; pass < passes; ++pass) {
    InputSpans by_host;
    Partition host_parts;
    for (const std::vector<int>& members : topology_.hosts()) {
      for (const int member : members) by_host.add(input, window(parts.part(member), pass, stride));
      host_parts.add(by_host.size() - host_parts.total());
    }
    Partition dealt;
    for (const int member : topology_.nearby()) {
      dealt.add(is_leader() ? window(parts.part(member), pass, stride).size : 0);
    }
    const auto host_sum = borrow(chunks_[0].buffer, is_leader() ? by_host.size() : 0);
    const auto total = borrow(chunks_[1].buffer, dealt.total());
    host_->reducescatter(by_host, share_out(by_host.size(), 1), as_output(host_sum),
                         reduction.without_postscale());
    if (is_leader()) {
      rail_->reducescatter(as_input(host_sum), host_parts, as_output(total),
                           reduction.without_prescale());
    }
    const Range own = window({0, output.size()}, pass, stride);
    host_->alltoall(as_input(total), dealt, {output, own}, share_out(own.size, 1));
  }
}

void ComposedBackend::allgather(const InputSpans& input, const OutputSpans& output,
                                const Partition& parts) {
  const Selection nearby(output, parts, topology_.nearby());
  host_->allgather(input, nearby.spans, nearby.sizes);

  OutputSpans by_host;
  OutputSpans foreign;
  Partition host_parts;
  for (const std::vector<int>& members : topology_.hosts()) {
    for (const int member : members) {
      by_host.add(output, parts.part(member));
      if (topology_.host_of(member) != topology_.host()) foreign.add(output, parts.part(member));
    }
    host_parts.add(by_host.size() - host_parts.total());
  }
  if (is_leader()) rail_->allgather({nearby.spans, {0, nearby.spans.size()}}, by_host, host_parts);
  host_->broadcast({foreign, {0, foreign.size()}}, foreign, 0);
}

// Chunk by chunk, so that the root's host, the network and the other hosts work side by side.
void ComposedBackend::broadcast(const InputSpans& input, const OutputSpans& output, int root) {
  const int root_host = topology_.host_of(root);
  const bool is_root = root == direct_.group().rank;
  for (std::size_t pass = 0; pass < count_passes(output.size(), chunk_bytes_); ++pass) {
    const Range range = window({0, output.size()}, pass, chunk_bytes_);
    const OutputSpans room(output, range);
    const InputSpans arrived(output, range);
    if (topology_.host() == root_host) {
      host_->broadcast(is_root ? InputSpans(input, range) : InputSpans(), room,
                       topology_.local_rank_of(root));
    }
    if (is_leader()) rail_->broadcast(arrived, room, root_host);
    if (topology_.host() != root_host) host_->broadcast(arrived, room, 0);
  }
}

// Every part has one sender and one receiver, so a detour through leaders would save no bytes.
void ComposedBackend::alltoall(const InputSpans& input, const Partition& sent,
                               const OutputSpans& output, const Partition& received) {
  // Without the barrier, a fast rank could exit while its peer is still connecting.
  if (pairwise_.connect()) barrier();
  const Selection given(input, sent, topology_.nearby());
  const Selection taken(output, received, topology_.nearby());
  host_->alltoall(given.spans, given.sizes, taken.spans, taken.sizes);
  pairwise_.exchange(input, sent, output, received);
}

void ComposedBackend::barrier() {
  host_->barrier();
  if (is_leader()) rail_->barrier();
  host_->barrier();
}

// Here the driving thread is always a background thread, and Gloo's thread needs a core too.
void ComposedBackend::allow_spinning(bool allowed) {
  host_->allow_spinning(allowed && host_->traits().has_spare_core);
}

void ComposedBackend::abort(const Error& cause) {
  host_->abort(cause);
  if (rail_) rail_->abort(cause);
  direct_.abort(cause);
}

Partition ComposedBackend::share_out(std::size_t bytes, int takers) const {
  Partition shares = Partition::even(bytes, takers);
  for (std::size_t idle = takers; idle < topology_.nearby().size(); ++idle) shares.add(0);
  return shares;
}

}  // namespace hvd
