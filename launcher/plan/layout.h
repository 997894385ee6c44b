// Assigns ranks to hosts.
#pragma once

#include <string>
#include <vector>

#include "launcher/plan/hosts.h"

namespace hvd::launcher {

struct Placement {
  int rank = 0;
  int local_rank = 0;
  // Among the hosts that have a process with this local rank.
  int cross_rank = 0;
  int cross_size = 0;

  bool operator==(const Placement&) const = default;
};

struct HostLayout {
  std::string name;
  std::vector<Placement> ranks;
  std::string user;

  bool operator==(const HostLayout&) const = default;
};

using Layout = std::vector<HostLayout>;

// Fills each host before the next, and leaves out those that get no rank. With no hosts, every
// rank runs on localhost.
Layout place_ranks(const std::vector<Host>& hosts, int process_count);

}  // namespace hvd::launcher
