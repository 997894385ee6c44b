// Describes the job as MPI_COMM_WORLD, for ranks that use MPI themselves.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hvd::launcher {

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
