// Which members of a group share a host.
#pragma once

#include <cstddef>
#include <vector>

#include "backends/group.h"

namespace hvd {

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
  int lanes() const { return lanes_; }

  Group host_group(const Group& group) const;
  // Only for members that are on a rail.
  Group lane_group(const Group& group) const;

 private:
  int rank_;
  std::vector<std::vector<int>> hosts_;
  std::vector<int> host_of_;
  int local_rank_ = 0;
  int lanes_;
};

}  // namespace hvd
