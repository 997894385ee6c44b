// One operation on this rank, from its submission to its outcome.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/error.h"
#include "runtime/description.h"

namespace hvd {

class GpuUse;

struct Buffers {
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::size_t bytes = 0;      // The size of the input.
  std::size_t row_bytes = 0;  // Known even when there are no rows.
};

// Provides the result for one tensor of an operation, or null if it cannot.
using Allocator = std::function<void*(std::size_t tensor, std::span<const std::int64_t> shape,
                                      std::size_t bytes)>;

// From Engine::submit until it has finished, its owner must neither move nor touch it.
struct Operation {
  Description description;
  std::vector<Buffers> buffers;  // One for each tensor.
  Allocator allocate;
  std::shared_ptr<GpuUse> gpu;          // Set if the buffers are on a GPU.
  std::vector<std::int64_t> send_rows;  // For alltoall, one for each rank.
  std::int64_t* received_rows = nullptr;
  std::int32_t* last_to_join = nullptr;  // For a join; it may be null.
  // The submitter waits for it immediately.
  bool is_blocking = false;
  bool is_on_demand = false;         // See HVD_ON_DEMAND.
  bool is_awaited_by_graph = false;  // See HVD_GRAPH_WAITS.
  // If set, nobody waits for the operation until this has been called.
  void (*notify)(void*) = nullptr;
  void* notify_context = nullptr;

  // ---- Set by the engine ----
  std::string encoded;         // The encoded description.
  std::uint64_t sequence = 0;  // Counts unnamed operations from 1; 0 for a named one.
  std::size_t place = 0;       // Its index among the pending operations.
  std::uint64_t ticket = 0;    // Its number among all operations of its queue.
  mutable bool is_awaited = false;
  bool is_stand_in = false;    // Made by the negotiator, and so not pending.
  bool has_stand_ins = false;  // Some rank is in join().
  bool is_finished = false;
  std::optional<Error> error;  // Only the driver touches it until is_finished is set.

  std::string label() const { return label_of(description, sequence); }

  // Call it under the queue's mutex. The notified thread needs that mutex before it can release the
  // operation.
  void mark_finished() {
    is_finished = true;
    if (notify != nullptr) notify(notify_context);
  }
};

}  // namespace hvd
