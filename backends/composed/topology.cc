#include "backends/composed/topology.h"

#include <fmt/core.h>

#include <algorithm>
#include <unordered_map>

namespace hvd {
namespace {

// One core limits a TCP stream to well below a fast link's rate, but each rail costs a Gloo thread.
constexpr int kMaxLanes = 4;

}  // namespace

Topology::Topology(const Group& group) : rank_(group.rank), lanes_(kMaxLanes) {
  std::unordered_map<int, int> index_of_host;
  for (int member = 0; member < group.size(); ++member) {
    const int host = group.session->welcome().host_of_rank[group.members[member]];
    const auto [entry, is_new] = index_of_host.emplace(host, static_cast<int>(hosts_.size()));
    if (is_new) hosts_.emplace_back();
    hosts_[entry->second].push_back(member);
    host_of_.push_back(entry->second);
  }
  local_rank_ = local_rank_of(rank_);
  for (const auto& members : hosts_) lanes_ = std::min(lanes_, static_cast<int>(members.size()));
}

int Topology::local_rank_of(int member) const {
  const std::vector<int>& members = hosts_[host_of(member)];
  return static_cast<int>(std::find(members.begin(), members.end(), member) - members.begin());
}

Group Topology::host_group(const Group& group) const {
  return group.subgroup(fmt::format("host{}", host()), nearby());
}

Group Topology::lane_group(const Group& group) const {
  std::vector<int> lane;
  lane.reserve(hosts_.size());
  for (const auto& members : hosts_) lane.push_back(members[local_rank_]);
  return group.subgroup(fmt::format("lane{}", local_rank_), lane);
}

}  // namespace hvd
