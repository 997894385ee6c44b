// Shared memory within each host and Gloo between hosts, so that data crosses each link once per
// host and not once per rank.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "backends/composed/composed_rounds.h"
#include "backends/gloo/gloo_backend.h"
#include "backends/interface/group.h"
#include "backends/shm/shm_backend.h"

namespace hvd {

// Which members of a group share a host.
// Members are named by their index in the group. Those of a host need not be consecutive.
class Topology {
 public:
  explicit Topology(const Group& group);

  // The members of each host. Hosts are in the order of their first members.
  const std::vector<std::vector<int>>& hosts() const { return hosts_; }
  int host_of(int member) const { return host_of_[member]; }
  int local_rank_of(int member) const;

  int host() const { return host_of(rank_); }
  int local_rank() const { return local_rank_; }
  const std::vector<int>& nearby() const { return hosts_[host()]; }

  // A rail consists of the members with the same local rank. Each rail carries a share of the data
  // between hosts. Rail 0 consists of the hosts' leaders.
  int rails() const { return rails_; }

  Group host_group(const Group& group) const;
  // Only for members that are on a rail.
  Group rail_group(const Group& group) const;

 private:
  int rank_;
  std::vector<std::vector<int>> hosts_;
  std::vector<int> host_of_;
  int local_rank_ = 0;
  int rails_;
};

// Sums run in rank order within a host, and then by Gloo's tree over the hosts.
class ComposedBackend final : public Backend {
 public:
  // The size of the chunk that one rail sends while the host works on the next and the previous
  // chunk. It stays in the cache, and takes a millisecond on a 10 Gbit/s link.
  static constexpr std::size_t kChunkBytes = std::size_t{1} << 20;

  // Blocks until every member is connected. `host` is the backend of Topology::host_group().
  ComposedBackend(const Group& group, std::unique_ptr<ShmBackend> host, const MergeMessages& merge,
                  const InterruptCheck& check, std::size_t chunk_bytes = kChunkBytes);

  Traits traits() const override {
    return {.name = "shared memory and Gloo", .max_payload = host_->traits().max_payload};
  }
  Rounds& rounds() override { return rounds_; }

  void allreduce(const InputSpans& input, const OutputSpans& output,
                 const Reduction& reduction) override;
  void reducescatter(const InputSpans& input, const Partition& parts, const OutputSpans& output,
                     const Reduction& reduction) override;
  void allgather(const InputSpans& input, const OutputSpans& output,
                 const Partition& parts) override;
  void broadcast(const InputSpans& input, const OutputSpans& output, int root) override;
  void alltoall(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                const Partition& received) override;
  void barrier() override;

  void allow_spinning(bool allowed) override;
  void abort(const Error& cause) override;

 private:
  // One chunk of an allreduce, as it passes through the three stages.
  struct Chunk {
    Range range;
    Partition shares;  // By local rank.
    std::span<std::byte> own_share;
    std::vector<std::byte> buffer;
  };

  bool is_leader() const { return topology_.local_rank() == 0; }
  // Returns a part for each rank of this host. The first `takers` ranks share `bytes`.
  Partition share_out(std::size_t bytes, int takers) const;
  void reduce_within_host(const InputSpans& input, Range range, const Reduction& reduction,
                          Chunk& chunk);

  Topology topology_;
  std::size_t chunk_bytes_;
  std::unique_ptr<ShmBackend> host_;
  std::unique_ptr<GlooBackend> rail_;  // Null for a member that is on no rail.
  Mesh direct_;                        // For alltoall alone.
  Pairwise pairwise_;
  SideThread side_;
  ComposedRounds rounds_;
  std::array<Chunk, 2> chunks_;
};

}  // namespace hvd
