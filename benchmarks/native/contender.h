// The interface between time_collectives.cc and a library. Each library implements it in one file.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <span>
#include <stdexcept>
#include <string>

namespace benchmark {

enum class Collective : std::uint8_t {
  kAllreduce,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kReducescatter,
  kSend,      // Each rank of the first half sends to its counterpart in the second half.
  kExchange,  // Two ranks send to each other at once. Only plain TCP has this.
};

struct Place {
  int rank;
  int size;

  bool is_sender() const { return rank < size / 2; }
  int counterpart() const { return (rank + size / 2) % size; }
};

inline std::string variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());  // NOLINT(concurrency-mt-unsafe)
  if (value == nullptr) throw std::runtime_error(name + " is not set");
  return value;
}

// These throw std::runtime_error, or end the process.
Place join_job();
// Reductions sum, rank 0 is the root, and every rank has an equal share.
void run(Collective collective, std::span<float> input, std::span<float> output);
void leave_job();
// Only Roundel defines this. The memory is never freed.
float* allocate_shared(std::size_t length);

}  // namespace benchmark
