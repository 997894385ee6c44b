// Shared memory within each host and TCP between hosts, so that data crosses each link once per
// host and not once per rank.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "backends/composed/composed_rounds.h"
#include "backends/interface/group.h"
#include "backends/shm/shm_backend.h"
#include "backends/tcp/tcp_backend.h"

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

// Sums run in rank order within a host, and then by the hypercube's tree over the hosts.
//
// A collective has three stages: shared memory hands each rail its share, the rails carry the
// shares between hosts, and shared memory hands out what has arrived. They work chunk by chunk and
// side by side, so the network never waits for the host.
class ComposedBackend final : public Backend {
 public:
  // Blocks until every member is connected. `host` is the backend of Topology::host_group().
  ComposedBackend(const Group& group, std::unique_ptr<ShmBackend> host, const MergeMessages& merge,
                  const InterruptCheck& check, std::size_t chunk_bytes = TcpBackend::kChunkBytes);

  Traits traits() const override {
    return {.name = "shared memory and TCP", .max_payload = host_->room_for_payload()};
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

  void allow_spinning(bool allowed) override;
  void abort(const Error& cause) override;

 private:
  class Stripes;
  using Stage = std::function<void(std::size_t chunk)>;

  bool is_leader() const { return topology_.local_rank() == 0; }
  void run_stages(const Stripes& stripes, const Stage& before, ChunkedCollective between,
                  const Stage& after);

  Topology topology_;
  std::size_t chunk_bytes_;
  std::unique_ptr<ShmBackend> host_;
  std::unique_ptr<TcpBackend> rail_;  // Null for a member that is on no rail.
  Mesh direct_;                       // For alltoall alone.
  Pairwise pairwise_;
  SideThread side_;
  ComposedRounds rounds_;
  std::vector<std::vector<std::byte>> sums_;  // For the chunks of a reducescatter, in rotation.
};

}  // namespace hvd
