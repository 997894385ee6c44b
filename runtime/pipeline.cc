#include "runtime/pipeline.h"

namespace hvd {

Pipeline::Pipeline(Backend& backend, int rank, int size, const Tuning& tuning)
    : rounds_(&backend.rounds()),
      max_cargo_(backend.traits().max_cargo),
      negotiator_(rank, size, tuning.cache_capacity),
      executor_(backend, rank, size, tuning.fusion_threshold) {}

void Pipeline::begin_round(std::span<Operation* const> operations, bool has_no_others) {
  rounds_->begin(negotiator_.announce(operations, has_no_others), cargo_for(operations),
                 negotiator_.has_unmatched());
  is_in_round_ = true;
}

const Verdicts* Pipeline::finish_round(Deadline deadline) {
  const RoundResult* round = rounds_->await_end(deadline);
  if (round == nullptr) return nullptr;
  is_in_round_ = false;
  const Verdicts& verdicts = negotiator_.conclude(round->messages);
  if (verdicts.is_unanimous && !round->cargo.empty()) {
    executor_.run_from_cargo(*verdicts.agreed.front(), round->cargo);
  } else {
    executor_.run(verdicts.agreed);
  }
  return &verdicts;
}

// A lone small allreduce takes its input along, and is then done after a single wait.
std::string_view Pipeline::cargo_for(std::span<Operation* const> operations) const {
  if (operations.size() != 1) return {};
  const Operation& operation = *operations.front();
  if (operation.description.kind != Collective::kAllreduce || operation.buffers.size() != 1) {
    return {};
  }
  const Buffers& buffers = operation.buffers.front();
  if (buffers.bytes > max_cargo_) return {};
  return {reinterpret_cast<const char*>(buffers.input), buffers.bytes};
}

}  // namespace hvd
