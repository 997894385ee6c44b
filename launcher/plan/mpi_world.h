// The job as MPI_COMM_WORLD shows it to ranks that use MPI themselves.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hvd::launcher {

inline constexpr std::string_view kMpiWorldVariable = "HOROVOD_MPI_WORLD";

// Without hosts there is none, and MPI sees each process alone.
struct MpiWorld {
  struct Host {
    std::string name;
    int size = 0;

    bool operator==(const Host&) const = default;
  };

  std::string name;         // Random, since it is all that PMIx asks of a caller.
  std::vector<Host> hosts;  // Ranks are numbered through them in order.

  int size() const {
    int sum = 0;
    for (const Host& host : hosts) sum += host.size;
    return sum;
  }
  bool operator==(const MpiWorld&) const = default;
};

}  // namespace hvd::launcher
