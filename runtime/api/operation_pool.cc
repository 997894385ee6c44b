#include "runtime/api/operation_pool.h"

#include <utility>

namespace hvd {
namespace {

// These two limits keep the pool to a few MiB.
constexpr std::size_t kMostOperations = 4096;
constexpr std::size_t kLongestEncoding = 256;

template <typename... Fields>
void zero(Fields&... fields) {
  ((fields = Fields()), ...);
}

// Resets each field, since assigning a new Operation is far slower. The structured bindings fail to
// compile when a field is added.
void renew(Operation& operation) {
  auto& [description, buffers, allocate, gpu, send_rows, received_rows, last_to_join, is_blocking,
         is_on_demand, is_awaited_by_graph, notify, notify_context, encoded, sequence, place,
         ticket, is_awaited, is_stand_in, has_stand_ins, is_finished, error] = operation;
  zero(received_rows, last_to_join, is_blocking, is_on_demand, is_awaited_by_graph, notify,
       notify_context, sequence, place, ticket, is_awaited, is_stand_in, has_stand_ins,
       is_finished);
  buffers.clear();
  allocate = nullptr;
  gpu.reset();
  send_rows.clear();
  encoded.clear();
  error.reset();

  auto& [scope, name, kind, op, prescale, postscale, root, terms, tensors, is_on_gpu] = description;
  zero(root, is_on_gpu);
  scope.clear();
  name.clear();
  terms.clear();
  kind = Collective::kBarrier;
  op = ReduceOp::kSum;
  prescale = postscale = 1;
}

}  // namespace

std::shared_ptr<Operation> OperationPool::take() {
  if (spare_.empty()) return std::make_shared<Operation>();
  std::shared_ptr<Operation> operation = std::move(spare_.back());
  spare_.pop_back();
  renew(*operation);
  return operation;
}

void OperationPool::give_back(std::shared_ptr<Operation> operation) {
  const bool is_ordinary =
      !operation->gpu && operation->buffers.size() <= 1 && operation->send_rows.empty() &&
      operation->encoded.size() <= kLongestEncoding && !is_pairwise(operation->description.kind);
  if (is_ordinary && spare_.size() < kMostOperations) spare_.push_back(std::move(operation));
}

}  // namespace hvd
