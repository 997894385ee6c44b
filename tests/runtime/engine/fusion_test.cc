#include <catch2/catch.hpp>

#include "runtime/engine/executor.h"

namespace hvd {
namespace {

Operation operation_of(Collective kind, std::size_t bytes, DataType type = DataType::kFloat32) {
  return {.description = {.kind = kind, .tensors = {{type, {}}}},
          .buffers = {{.bytes = bytes, .row_bytes = 4}}};
}

// Returns each batch as the indices of its operations.
std::vector<std::vector<int>> plan(std::vector<Operation> operations, std::size_t threshold) {
  std::vector<Operation*> pointers;
  pointers.reserve(operations.size());
  for (Operation& operation : operations) pointers.push_back(&operation);
  std::vector<std::vector<int>> batches;
  for (const Batch& batch : fuse(pointers, threshold)) {
    batches.emplace_back();
    for (const Piece& piece : batch) {
      batches.back().push_back(static_cast<int>(piece.operation - operations.data()));
    }
  }
  return batches;
}

using Plan = std::vector<std::vector<int>>;
constexpr Collective kSum = Collective::kAllreduce;

TEST_CASE("a batch fills up to the threshold, and a larger tensor travels alone") {
  CHECK(plan({operation_of(kSum, 60), operation_of(kSum, 500), operation_of(kSum, 40),
              operation_of(kSum, 4)},
             100) == Plan{{1}, {0, 2}, {3}});
}

TEST_CASE("a large tensor does not wait behind a batch that is complete only later") {
  CHECK(plan({operation_of(kSum, 4), operation_of(kSum, 500), operation_of(kSum, 4),
              operation_of(kSum, 500), operation_of(kSum, 4), operation_of(kSum, 500)},
             100) == Plan{{1}, {3}, {0, 2, 4}, {5}});
}

TEST_CASE("a threshold of zero turns fusion off") {
  CHECK(plan({operation_of(kSum, 0), operation_of(kSum, 0)}, 0) == Plan{{0}, {1}});
}

TEST_CASE("sums fuse by type, even if interleaved, and copies whatever their type") {
  for (const Collective kind : {kSum, Collective::kBroadcast}) {
    CHECK(
        plan({operation_of(kind, 4), operation_of(kind, 4, DataType::kInt8), operation_of(kind, 4)},
             100) == (kind == kSum ? Plan{{1}, {0, 2}} : Plan{{0, 1, 2}}));
  }
}

TEST_CASE("this rank's own number of rows does not steer the fusion of allgathers") {
  const Collective gather = Collective::kAllgather;
  CHECK(plan({operation_of(gather, 0), operation_of(gather, 4000)}, 100) == Plan{{0, 1}});
}

}  // namespace
}  // namespace hvd
