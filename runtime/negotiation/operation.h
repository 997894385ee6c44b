// One operation on this rank, from its submission to its outcome.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/data_type.h"
#include "common/deadline.h"
#include "common/error.h"

namespace hvd {

// The description of an operation: what all ranks must agree on before it can run.

enum class Collective : std::uint8_t {
  kAllreduce,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kReducescatter,
  kBarrier,
  kJoin,
  kAgreement,  // A barrier whose `terms` must be equal, and that a rank in join() does not pass.
  kSend,
  kReceive,
};

// In capitals, as in Horovod's messages.
std::string_view name_of(Collective kind);

// Whether the ranks' tensors may have different numbers of rows.
constexpr bool has_free_rows(Collective kind) {
  return kind == Collective::kAllgather || kind == Collective::kAlltoall;
}

constexpr bool is_pairwise(Collective kind) {
  return kind == Collective::kSend || kind == Collective::kReceive;
}

struct TensorType {
  DataType type = DataType::kFloat32;
  std::vector<std::int64_t> shape;

  bool operator==(const TensorType&) const = default;
  // The shape must have been checked.
  std::size_t bytes() const;
};

// Fields that do not apply to the kind keep their defaults.
struct Description {
  std::string scope;
  std::string name;  // If empty, so is the scope.
  Collective kind = Collective::kBarrier;
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1;
  double postscale = 1;
  int root = 0;       // Or the peer of a send or a receive. A rank of the job, not of the set.
  std::string terms;  // The text of an agreement. For a send or a receive, its process set.
  std::vector<TensorType> tensors;
  bool is_on_gpu = false;  // The ranks need not use the same GPU index.
};

// Two descriptions match if and only if their encodings are equal, so row counts that may differ
// are left out.
std::string encode(const Description& description);
void encode(const Description& description, std::string& bytes);  // Overwrites `bytes`.
Description decode_description(std::string_view encoded);

// The start of an encoding, which holds its scope and name.
std::string_view full_name_in(std::string_view encoded);
Collective kind_in(std::string_view encoded);

// For messages: "'scope.name'", or "unnamed operation 3".
std::string label_of(const Description& description, std::uint64_t sequence);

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
  // Gets the last rank to join, or the sender of a receive from any rank. It may be null.
  std::int32_t* found_rank = nullptr;
  std::vector<int> senders;  // The ranks that such a receive waits for.
  // The submitter waits for it immediately.
  bool is_blocking = false;
  bool is_on_demand = false;         // See HVD_ON_DEMAND.
  bool is_awaited_by_graph = false;  // See HVD_GRAPH_WAITS.
  // If set, nobody waits for the operation until this has been called.
  void (*notify)(void*) = nullptr;
  void* notify_context = nullptr;

  // ---- Set by the engine ----
  // These three stay valid if the operation is submitted again with the same description.
  std::string encoded;  // The encoded description. Clear it whenever that changes.
  std::size_t name_hash = 0;
  std::uint32_t cached_id = 0;      // Where `encoded` was last seen in a cache. It is only a guess.
  Operation* next_named = nullptr;  // The next pending operation in its bucket of names.
  std::uint64_t sequence = 0;       // Counts unnamed operations from 1; 0 for a named one.
  std::size_t place = 0;            // Its index among the pending operations.
  std::uint64_t ticket = 0;         // Its number among all operations of its queue.
  // For a send or a receive: whether its bytes are moving, and its times if the timeline is on.
  bool is_moving = false;
  Clock::time_point submitted_at;
  Clock::time_point moving_since;
  mutable bool is_awaited = false;
  bool is_stand_in = false;    // Made by the negotiator, and so not pending.
  bool has_stand_ins = false;  // Some rank is in join().
  mutable bool is_finished = false;
  std::optional<Error> error;  // Only the driver touches it until is_finished is set.

  std::string label() const { return label_of(description, sequence); }

  // Prepares an operation that has succeeded for another submission.
  void restart() {
    sequence = 0;
    is_awaited = has_stand_ins = is_finished = false;
  }

  // Call it under the queue's mutex, and do not touch the operation afterwards.
  void mark_finished() {
    if (notify != nullptr) notify(notify_context);
    std::atomic_ref(is_finished).store(true, std::memory_order_release);
  }
  // Whether it has finished, without the queue's mutex. It may still be false when `notify` runs.
  bool is_released() const { return std::atomic_ref(is_finished).load(std::memory_order_acquire); }
};

// One tensor of an operation.
struct Piece {
  Operation* operation = nullptr;
  std::size_t index = 0;

  Buffers& buffers() const { return operation->buffers[index]; }
  const TensorType& tensor() const { return operation->description.tensors[index]; }
};

// The pieces that go into one call of the backend. Never empty.
using Batch = std::vector<Piece>;

}  // namespace hvd
