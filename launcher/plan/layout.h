// Assigns ranks to hosts.
#pragma once

#include <string>
#include <string_view>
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

// Describes the job as MPI_COMM_WORLD, for ranks that use MPI themselves.

inline constexpr std::string_view kMpiWorldVariable = "HOROVOD_MPI_WORLD";

// If `hosts` is empty there is no world, and MPI sees each process alone.
struct MpiWorld {
  struct Host {
    std::string name;
    int size = 0;

    bool operator==(const Host&) const = default;
  };

  std::string name;         // Random, since it is PMIx's only credential.
  std::vector<Host> hosts;  // Ranks are numbered through the hosts in order.

  int size() const {
    int sum = 0;
    for (const Host& host : hosts) sum += host.size;
    return sum;
  }
  bool operator==(const MpiWorld&) const = default;
};

}  // namespace hvd::launcher
