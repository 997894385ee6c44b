#include "runtime/api/operation_pool.h"

#include <utility>

namespace hvd {
namespace {

// Together they keep the pool to a few MiB.
constexpr std::size_t kMostOperations = 4096;
constexpr std::size_t kLongestEncoding = 256;

template <typename Container>
Container emptied(Container& container) {
  container.clear();
  return std::move(container);
}

}  // namespace

std::shared_ptr<Operation> OperationPool::take() {
  if (spare_.empty()) return std::make_shared<Operation>();
  std::shared_ptr<Operation> operation = std::move(spare_.back());
  spare_.pop_back();
  Description& description = operation->description;
  *operation = {.description = {.scope = emptied(description.scope),
                                .name = emptied(description.name),
                                .tensors = std::move(description.tensors)},
                .buffers = emptied(operation->buffers),
                .encoded = emptied(operation->encoded)};
  return operation;
}

void OperationPool::give_back(std::shared_ptr<Operation> operation) {
  const bool is_ordinary = !operation->gpu && operation->buffers.size() <= 1 &&
                           operation->encoded.size() <= kLongestEncoding &&
                           !is_pairwise(operation->description.kind);
  if (is_ordinary && spare_.size() < kMostOperations) spare_.push_back(std::move(operation));
}

}  // namespace hvd
