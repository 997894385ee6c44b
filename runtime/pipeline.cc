#include "runtime/pipeline.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "runtime/gpu/gpu_executor.h"

namespace hvd {

Pipeline::Pipeline(Backend& backend, Membership members, const Tuning& tuning,
                   const Recorder& recorder, GpuContext& gpu)
    : members_(std::move(members)),
      recorder_(recorder),
      rounds_(&backend.rounds()),
      max_cargo_(backend.traits().max_cargo),
      negotiator_(members_.own_rank, members_.size(), tuning.cache_capacity),
      executor_(backend, members_, tuning.fusion_threshold, recorder),
      gpu_executor_(std::make_unique<GpuExecutor>(gpu, executor_, members_, tuning.fusion_threshold,
                                                  recorder)) {}

Pipeline::~Pipeline() = default;

void Pipeline::begin_round(std::span<Operation* const> operations, bool has_no_others) {
  if (recorder_.is_on()) recorder_.note_announced(operations);
  Cargo cargo = cargo_for(operations);
  gpu_executor_->note_announced(operations);
  // A rank with GPU work uses the inline payload to say that it has reserved a launch. It never
  // sends allreduce data in the same round, so the two kinds of payload cannot be confused.
  if (gpu_executor_->has_pending()) {
    const bool has_reserved = cargo.bytes.empty() && gpu_executor_->reserve_launch();
    cargo = has_reserved ? Cargo{"r", {DataType::kUint8, ReduceOp::kMax}} : Cargo{};
  }
  rounds_->begin(negotiator_.announce(operations, has_no_others), cargo,
                 negotiator_.has_unmatched());
  is_in_round_ = true;
  ++round_number_;
}

const Verdicts* Pipeline::finish_round(Deadline deadline) {
  const RoundResult* round = rounds_->await_end(deadline);
  if (round == nullptr) return nullptr;
  is_in_round_ = false;
  if (recorder_.is_on()) recorder_.note_heard(negotiator_, round->messages);
  const Verdicts& verdicts = negotiator_.conclude(round->messages);
  if (recorder_.is_on()) recorder_.note_verdicts(verdicts);
  const bool have_all_carried = !round->cargo.empty();
  if (verdicts.is_unanimous && have_all_carried && !gpu_executor_->has_pending()) {
    executor_.run_from_cargo(*verdicts.agreed.front(), round->cargo);
  } else {
    gpu_executor_->note_settled(verdicts.agreed);
    gpu_executor_->note_settled(verdicts.refused);
    is_transferring_.store(true, std::memory_order_relaxed);
    run(verdicts.agreed, have_all_carried);
    is_transferring_.store(false, std::memory_order_relaxed);
  }
  return &verdicts;
}

void Pipeline::abandon_round() { gpu_executor_->cancel_reservation(); }

void Pipeline::note_departure(std::uint64_t rounds, const Error& cause) {
  gpu_executor_->note_departure(rounds, cause);
}

// GPU work goes first, since it only has to be queued.
void Pipeline::run(std::span<Operation* const> operations, bool have_all_reserved) {
  for (Operation* operation : operations) refuse_if_without_rows(*operation);
  const auto is_on_gpu = [](const Operation* each) { return each->description.is_on_gpu; };
  if (std::ranges::none_of(operations, is_on_gpu)) {
    gpu_executor_->cancel_reservation();
    return executor_.run(operations);
  }
  std::vector<Operation*> on_gpu;
  std::vector<Operation*> on_host;
  for (Operation* each : operations) (is_on_gpu(each) ? on_gpu : on_host).push_back(each);
  have_all_reserved ? gpu_executor_->run_reserved(on_gpu, round_number_)
                    : gpu_executor_->run(on_gpu);
  executor_.run(on_host);
}

// A single small allreduce sends its input along with the round, and then completes after one wait.
Cargo Pipeline::cargo_for(std::span<Operation* const> operations) {
  if (operations.size() != 1) return {};
  Operation& operation = *operations.front();
  if (operation.description.kind != Collective::kAllreduce || operation.buffers.size() != 1 ||
      operation.description.op == ReduceOp::kAdasum || operation.description.is_on_gpu) {
    return {};
  }
  return executor_.cargo_for(operation, max_cargo_);
}

}  // namespace hvd
