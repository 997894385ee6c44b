#include "backends/composed/composed_backend.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "common/scope_exit.h"

namespace hvd {
namespace {

// Each rail needs a stream of its own.
constexpr int kMaxRails = kStreamsPerHost;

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
  return group.subgroup(fmt::format("rail{}", local_rank_), rail);
}

namespace {

using Kind = ChunkedCollective::Kind;

// Ranges of buffers as one sequence of bytes, with a part for each rank.
template <typename Byte>
struct Selection {
  Selection() = default;
  Selection(const Spans<Byte>& whole, const Partition& parts, const std::vector<int>& members) {
    for (const int member : members) {
      spans.add(whole, parts.part(member));
      end_part();
    }
  }

  void end_part() { sizes.add(spans.size() - sizes.total()); }
  InputSpans part(int index) const { return {spans, sizes.part(index)}; }

  Spans<Byte> spans;
  Partition sizes;
};

// The parts of each host's members, as one block.
template <typename Byte>
std::vector<Selection<Byte>> blocks_of(const Spans<Byte>& whole, const Partition& parts,
                                       const Topology& topology) {
  std::vector<Selection<Byte>> blocks;
  blocks.reserve(topology.hosts().size());
  for (const auto& members : topology.hosts()) blocks.emplace_back(whole, parts, members);
  return blocks;
}

template <typename Byte>
std::vector<std::size_t> sizes_of(const std::vector<Selection<Byte>>& blocks) {
  std::vector<std::size_t> sizes;
  sizes.reserve(blocks.size());
  for (const auto& block : blocks) sizes.push_back(block.spans.size());
  return sizes;
}

std::unique_ptr<TcpBackend> connect_rail(const Group& group, const Topology& topology,
                                         const MergeMessages& merge, const InterruptCheck& check,
                                         std::size_t chunk_bytes) {
  if (topology.local_rank() >= topology.rails()) return nullptr;
  return std::make_unique<TcpBackend>(topology.rail_group(group), merge, check, chunk_bytes,
                                      topology.rails());
}

}  // namespace

// Shares out blocks of bytes among the rails, and cuts the shares into chunks. A chunk holds one
// window of each block.
class ComposedBackend::Stripes {
 public:
  Stripes(const ComposedBackend& backend, const std::vector<std::size_t>& blocks)
      : ranks_(static_cast<int>(backend.topology_.nearby().size())) {
    // A rail with a smaller share would add packets and save no time.
    constexpr std::size_t kChunksPerSmallestShare = 16;
    const std::size_t largest = std::ranges::max(blocks);
    const std::size_t chunk_bytes = backend.chunk_bytes_;
    const std::size_t worthwhile = largest * blocks.size() * kChunksPerSmallestShare / chunk_bytes;
    rails_ = static_cast<int>(std::clamp<std::size_t>(worthwhile, 1, backend.topology_.rails()));
    for (const std::size_t block : blocks) shares_.push_back(Partition::even(block, rails_));
    // The more rails, the smaller their chunks, so that the first and the last take no longer.
    const std::size_t share = Partition::even(largest, rails_).largest();
    const std::size_t smaller = std::min<std::size_t>(rails_, 4);
    stride_ = std::min(stride_for(share, blocks.size(), chunk_bytes),
                       std::max(kCacheLine, whole_lines(chunk_bytes / smaller / blocks.size())));
    chunks_ = count_passes(share, stride_);
    lead_ = ChunkPipeline::kWindow * smaller / rails_;
  }

  int rails() const { return rails_; }
  std::size_t chunks() const { return chunks_; }
  // How many chunks the first stage may be ahead of the last. A host's rails share one window.
  std::size_t lead() const { return lead_; }

  // It is empty for a local rank that carries nothing.
  Range window_of(std::size_t block, int local_rank, std::size_t chunk) const {
    return local_rank < rails_ ? window(shares_[block].part(local_rank), chunk, stride_) : Range();
  }

  // One chunk of a single block, with a part for each rank of the host.
  template <typename Byte>
  Selection<Byte> by_rank(const Spans<Byte>& block, std::size_t chunk) const {
    Selection<Byte> selection;
    for (int rank = 0; rank < ranks_; ++rank) {
      selection.spans.add(block, window_of(0, rank, chunk));
      selection.end_part();
    }
    return selection;
  }

  // The same for all blocks but `skipped`.
  template <typename Byte>
  Selection<Byte> by_rank(const std::vector<Selection<Byte>>& blocks, std::size_t chunk,
                          int skipped = -1) const {
    Selection<Byte> selection;
    for (int rank = 0; rank < ranks_; ++rank) {
      for (int block = 0; rank < rails_ && block < std::ssize(blocks); ++block) {
        if (block != skipped)
          selection.spans.add(blocks[block].spans, window_of(block, rank, chunk));
      }
      selection.end_part();
    }
    return selection;
  }

 private:
  int ranks_;
  int rails_;
  std::vector<Partition> shares_;  // By block.
  std::size_t stride_;
  std::size_t chunks_;
  std::size_t lead_;
};

ComposedBackend::ComposedBackend(const Group& group, std::unique_ptr<ShmBackend> host,
                                 const MergeMessages& merge, const InterruptCheck& check,
                                 std::size_t chunk_bytes)
    : topology_(group),
      chunk_bytes_(chunk_bytes),
      host_(std::move(host)),
      rail_(connect_rail(group, topology_, merge, check, chunk_bytes)),
      direct_(group),
      pairwise_(direct_, topology_.nearby(),
                count_passes(kStreamsPerHost, (topology_.hosts().size() - 1) * topology_.rails() *
                                                  topology_.rails())),
      rounds_(host_->rounds(), is_leader() ? &rail_->rounds() : nullptr,
              topology_.nearby().size() == 1, side_, merge) {
  if (!rail_) publish_address(group);
  // Without this vote a fast rank could exit, and the server with it, while another rail is still
  // connecting.
  group.session->vote(group.name + "/composed/connected", group.size(), "", check);
}

// All ranks of a host run `before` and `after` in the same order, as shared memory needs. The side
// thread drives the rail meanwhile, since a rank that waits for its host must not stop sending.
void ComposedBackend::run_stages(const Stripes& stripes, const Stage& before,
                                 ChunkedCollective between, const Stage& after) {
  const std::size_t chunks = between.chunks = stripes.chunks();
  const bool carries = topology_.local_rank() < stripes.rails();
  if (chunks == 1) {
    before(0);
    if (carries) rail_->run(between);
    return after(0);
  }

  std::atomic<std::size_t> released = 0;
  std::mutex mutex;
  std::condition_variable changed;
  std::size_t finished = carries ? 0 : chunks;
  bool has_stopped = false;
  between.released = &released;
  between.on_finished = [&](std::size_t count) {
    const std::scoped_lock lock(mutex);
    finished = count;
    changed.notify_one();
  };
  const auto between_hosts = [&] {
    const ScopeExit stop([&] {
      const std::scoped_lock lock(mutex);
      has_stopped = true;
      changed.notify_one();
    });
    rail_->run(between);
  };
  const auto await_chunk = [&](std::size_t chunk) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return finished > chunk || has_stopped; });
    return finished > chunk;
  };
  const auto within_host = [&] {
    const std::size_t lead = std::min(stripes.lead(), chunks);
    for (std::size_t next = 0; next < chunks + lead; ++next) {
      if (next >= lead && !await_chunk(next - lead)) return;  // The side thread has the error.
      if (next >= lead) after(next - lead);
      if (next >= chunks) continue;
      before(next);
      released = next + 1;
      if (carries) rail_->mesh().nudge();
    }
  };
  if (!carries || chunks == 0) return within_host();
  side_.run_both(between_hosts, [&] {
    try {
      within_host();
    } catch (const std::exception& fault) {
      rail_->abort(Error(ErrorKind::kSystem, fault.what()));  // Or it would wait for more chunks.
      throw;
    }
  });
}

// The host's sum of each share goes straight into the output, and is reduced there between hosts.
void ComposedBackend::allreduce(const InputSpans& input, const OutputSpans& output,
                                const Reduction& reduction) {
  const Stripes stripes(*this, {input.size()});
  const int own = topology_.local_rank();
  const auto sum_within_host = [&](std::size_t chunk) {
    const Selection shares = stripes.by_rank(input, chunk);
    host_->reducescatter(shares.spans, shares.sizes, {output, stripes.window_of(0, own, chunk)},
                         reduction.without_postscale());
  };
  const auto chunk_at = [&](std::size_t chunk) {
    const Range share = stripes.window_of(0, own, chunk);
    return Chunk{{output, share}, {output, share}};
  };
  const auto hand_out = [&](std::size_t chunk) {
    const Selection shares = stripes.by_rank(output, chunk);
    host_->allgather(shares.part(own), shares.spans, shares.sizes);
  };
  run_stages(
      stripes, sum_within_host,
      {.kind = Kind::kAllreduce, .chunk_at = chunk_at, .reduction = reduction.without_prescale()},
      hand_out);
}

void ComposedBackend::reducescatter(const InputSpans& input, const Partition& parts,
                                    const OutputSpans& output, const Reduction& reduction) {
  const auto blocks = blocks_of(input, parts, topology_);
  const Stripes stripes(*this, sizes_of(blocks));
  const int own = topology_.local_rank();
  const int host = topology_.host();
  const Partition& members = blocks[host].sizes;
  sums_.resize(std::max(sums_.size(), stripes.lead()));
  const auto sum_of = [&](std::size_t chunk) -> auto& { return sums_[chunk % stripes.lead()]; };

  const auto sum_within_host = [&](std::size_t chunk) {
    const Selection shares = stripes.by_rank(blocks, chunk);
    const std::span sum = borrow(sum_of(chunk), shares.sizes.part(own).size);
    host_->reducescatter(shares.spans, shares.sizes, {sum.data(), sum.size()},
                         reduction.without_postscale());
  };
  // The result replaces the start of the host's sum.
  const auto chunk_at = [&](std::size_t chunk) {
    Partition sizes;
    for (std::size_t block = 0; block < blocks.size(); ++block) {
      sizes.add(stripes.window_of(block, own, chunk).size);
    }
    std::byte* sum = sum_of(chunk).data();
    return Chunk{{sum, sizes.total()}, {sum, sizes.part(host).size}, sizes};
  };
  const auto hand_out = [&](std::size_t chunk) {
    Partition sent;
    Selection<std::byte> received;
    for (int rank = 0; rank < members.count(); ++rank) {
      sent.add(overlap(members.part(rank), stripes.window_of(host, own, chunk)).size);
      received.spans.add(output, within(members.part(own), stripes.window_of(host, rank, chunk)));
      received.end_part();
    }
    host_->alltoall({sum_of(chunk).data(), sent.total()}, sent, received.spans, received.sizes);
  };
  run_stages(stripes, sum_within_host,
             {.kind = Kind::kReducescatter,
              .chunk_at = chunk_at,
              .reduction = reduction.without_prescale()},
             hand_out);
}

void ComposedBackend::allgather(const InputSpans& input, const OutputSpans& output,
                                const Partition& parts) {
  const auto blocks = blocks_of(output, parts, topology_);
  const Stripes stripes(*this, sizes_of(blocks));
  const int own = topology_.local_rank();
  const int host = topology_.host();
  const Partition& members = blocks[host].sizes;

  const auto gather_within_host = [&](std::size_t chunk) {
    InputSpans given;
    Selection<std::byte> gathered;
    for (int rank = 0; rank < members.count(); ++rank) {
      for (int rail = 0; rail < stripes.rails(); ++rail) {
        const Range share = stripes.window_of(host, rail, chunk);
        gathered.spans.add(blocks[host].spans, overlap(members.part(rank), share));
        if (rank == own) given.add(input, within(members.part(own), share));
      }
      gathered.end_part();
    }
    host_->allgather(given, gathered.spans, gathered.sizes);
  };
  const auto chunk_at = [&](std::size_t chunk) {
    Selection<std::byte> by_host;
    for (std::size_t block = 0; block < blocks.size(); ++block) {
      by_host.spans.add(blocks[block].spans, stripes.window_of(block, own, chunk));
      by_host.end_part();
    }
    return Chunk{by_host.part(host), by_host.spans, by_host.sizes};
  };
  const auto hand_out = [&](std::size_t chunk) {
    const Selection foreign = stripes.by_rank(blocks, chunk, host);
    host_->allgather(foreign.part(own), foreign.spans, foreign.sizes);
  };
  run_stages(stripes, gather_within_host, {.kind = Kind::kAllgather, .chunk_at = chunk_at},
             hand_out);
}

void ComposedBackend::broadcast(const InputSpans& input, const OutputSpans& output, int root) {
  const Stripes stripes(*this, {output.size()});
  const int own = topology_.local_rank();
  const int root_host = topology_.host_of(root);
  const auto spread_on_root_host = [&](std::size_t chunk) {
    if (topology_.host() != root_host) return;
    const bool is_root = root == direct_.group().rank;
    host_->broadcast(is_root ? stripes.by_rank(input, chunk).spans : InputSpans(),
                     stripes.by_rank(output, chunk).spans, topology_.local_rank_of(root));
  };
  const auto chunk_at = [&](std::size_t chunk) {
    const Range share = stripes.window_of(0, own, chunk);
    return Chunk{{output, share}, {output, share}};
  };
  const auto hand_out = [&](std::size_t chunk) {
    if (topology_.host() == root_host) return;
    const Selection shares = stripes.by_rank(output, chunk);
    host_->allgather(shares.part(own), shares.spans, shares.sizes);
  };
  run_stages(stripes, spread_on_root_host,
             {.kind = Kind::kBroadcast, .chunk_at = chunk_at, .root = root_host}, hand_out);
}

// Every part has one sender and one receiver, so a detour through the rails would save no bytes.
void ComposedBackend::alltoall(const InputSpans& input, const Partition& sent,
                               const OutputSpans& output, const Partition& received) {
  pairwise_.connect();
  const Selection given(input, sent, topology_.nearby());
  const Selection taken(output, received, topology_.nearby());
  const auto within_host = [&] {
    host_->alltoall(given.spans, given.sizes, taken.spans, taken.sizes);
  };
  const auto between_hosts = [&] { pairwise_.exchange(input, sent, output, received); };
  if (given.spans.size() > chunk_bytes_ / 4) return side_.run_both(between_hosts, within_host);
  within_host();
  between_hosts();
}

void ComposedBackend::allow_spinning(bool allowed) {
  host_->allow_spinning(allowed || host_->traits().has_spare_core);
  if (rail_) rail_->mesh().allow_spinning(allowed && host_->has_core_per_rank());
}

void ComposedBackend::abort(const Error& cause) {
  host_->abort(cause);
  if (rail_) rail_->abort(cause);
  direct_.abort(cause);
}

}  // namespace hvd
