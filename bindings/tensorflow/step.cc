#include "step.h"

#include <cmath>
#include <vector>

#include "fault.h"

namespace hvd::tf {
namespace {

// The regular checks come at the same steps as those of horovod/common/replicas.py.
constexpr std::int64_t kFirstCheck = 2;
constexpr std::int64_t kCheckInterval = 160;
constexpr std::size_t kLongestError = 4096;

std::atomic<ReplicaCheck> replica_check = nullptr;

}  // namespace

StepHeader::StepHeader(std::int32_t layout, bool asks_for_check)
    : layout_(layout), values_{1, asks_for_check ? 1.0F : 0.0F} {}

hvd_status StepHeader::reduce(std::span<const hvd_tensor> gradients, const hvd_options& options,
                              hvd_request* request) {
  std::int32_t position = 0;
  std::int32_t size = 0;
  check(hvd_get_place_in_set(options.process_set, &position, &size));
  scale_ = options.prescale * options.postscale / (options.op == HVD_AVERAGE ? size : 1);

  // The library compares the ranks' shapes anyway, so the layout is encoded as the width of an
  // empty tensor.
  const std::int64_t length = kFields;
  const std::array<std::int64_t, 2> no_rows{0, layout_};
  std::vector<hvd_tensor> tensors(gradients.begin(), gradients.end());
  tensors.push_back({.input = values_.data(),
                     .output = values_.data(),
                     .shape = &length,
                     .ndim = 1,
                     .dtype = HVD_FLOAT32});
  tensors.push_back({.shape = no_rows.data(), .ndim = 2, .dtype = HVD_FLOAT32});
  return hvd_allreduce(tensors.data(), tensors.size(), &options, request);
}

std::int32_t StepHeader::members() const {
  return static_cast<std::int32_t>(std::lround(values_[kMembers] / scale_));
}

void check_step(hvd_status status, const std::string& complaint) {
  if (status != HVD_ERROR_MISMATCH || complaint.empty()) return;
  throw Fault(kFailedPrecondition, complaint + ". In detail: " + hvd_last_error());
}

void set_replica_check(ReplicaCheck check) { replica_check = check; }

bool StepState::asks_for_check(std::int64_t run_count) const {
  const bool is_due = verdict == kAskRegularly && run_count % kCheckInterval == kFirstCheck;
  return key > 0 && (is_due || verdict == kAskAtNextStep);
}

void StepState::check_replicas(const std::string& name, std::int64_t run_count) {
  const ReplicaCheck check = replica_check;
  if (check == nullptr) return;
  std::array<char, kLongestError + 1> error{};
  verdict = check(key, name.c_str(), run_count, error.data(), kLongestError);
  if (verdict == kFail) throw Fault(kFailedPrecondition, error.data());
}

}  // namespace hvd::tf
