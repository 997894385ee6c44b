// The description of an operation: what all ranks must agree on before it can run.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/data_type.h"

namespace hvd {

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

}  // namespace hvd
