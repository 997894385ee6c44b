// The backends that the conformance suite runs against. Add a new backend in subjects.cc.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backends/interface/backend.h"
#include "backends/interface/group.h"

namespace hvd::testing {

// One kind of backend, for one number of ranks.
struct Subject {
  std::string name;
  int size = 1;
  // The most that one pass moves: a slot or a chunk.
  std::size_t pass_bytes = 0;
  // Called once per team. All ranks then call the returned function concurrently.
  using Make = std::function<std::unique_ptr<Backend>(const Group& group)>;
  std::function<Make()> prepare;
  // One character per rank names its host. Empty if all ranks share a host.
  std::string hosts;

  // All ranks, host by host.
  std::vector<int> ranks_by_host() const;
};

Subject tcp_subject(int size, std::size_t chunk_bytes);

// Returns backends with buffers so small that a few hundred bytes take several passes.
std::vector<Subject> small_subjects(const std::vector<int>& sizes = {1, 2, 3, 7});
// Adds NCCL with 1, 2 and 3 ranks. NCCL has no negotiation rounds and no fixed summation order.
std::vector<Subject> with_gpus(std::vector<Subject> subjects);
// Returns backends with the buffer sizes of a real job.
std::vector<Subject> real_subjects(const std::vector<int>& sizes);

// The merge function of every subject. Any grouping of the ranks gives the same text.
std::string concatenate(std::string_view lower, std::string_view upper);

}  // namespace hvd::testing
