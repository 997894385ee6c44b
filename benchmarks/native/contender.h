// The interface between time_collectives.cc and a library. Each library implements it in one file.
#pragma once

#include <cstdint>
#include <span>

namespace benchmark {

enum class Collective : std::uint8_t {
  kAllreduce,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kReducescatter
};

struct Place {
  int rank;
  int size;
};

// These throw std::runtime_error, or end the process.
Place join_job();
// Reductions sum, rank 0 is the root, and every rank has an equal share.
void run(Collective collective, std::span<float> input, std::span<float> output);
void leave_job();

}  // namespace benchmark
