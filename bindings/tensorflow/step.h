// The header of a training step: how many ranks take part, whether they have the same gradients,
// and whether a replica check is due. It travels in host memory, with some of the gradients.
#pragma once

#include <hvd.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace hvd::tf {

class StepHeader {
 public:
  // `layout` is a checksum of which gradients this rank has.
  StepHeader(std::int32_t layout, bool asks_for_check);

  // Starts a Sum or an Average of the header and the gradients. The operation borrows this object,
  // and fails with a mismatch if the ranks' layouts differ.
  hvd_status reduce(std::span<const hvd_tensor> gradients, const hvd_options& options,
                    hvd_request* request);

  // ---- After the allreduce ----
  // Ranks in join() do not count.
  std::int32_t members() const;
  bool is_check_due() const { return values_[kRequests] != 0; }

 private:
  enum Field : std::uint8_t { kMembers, kRequests, kFields };

  std::int32_t layout_;
  std::array<float, kFields> values_;
  double scale_ = 1;  // What the allreduce multiplies a sum by.
};

// Throws on a failed status, with `complaint` as the message if the ranks' layouts differed.
void check_step(hvd_status status, const std::string& complaint);

// Compares the ranks' variables, and returns one of StepState::Verdict. It may block, and several
// may run at once. `name` is that of the step, and so the same on all ranks.
using ReplicaCheck = int (*)(std::int64_t key, const char* name, std::int64_t run_count,
                             char* error, std::size_t capacity);
// Sets the check for the whole process. Null removes it.
void set_replica_check(ReplicaCheck check);

// The attributes of one HorovodStep node, and its schedule of replica checks.
struct StepState {
  enum Verdict : std::uint8_t { kAskRegularly, kAskAtNextStep, kAskNever, kFail };

  bool asks_for_check(std::int64_t run_count) const;
  // Calls the ReplicaCheck, and throws a Fault if that says so.
  void check_replicas(const std::string& name, std::int64_t run_count);

  std::int32_t layout = 0;
  std::string complaint;
  std::int64_t key = 0;  // This node asks for checks only if the key is positive.
  std::atomic<std::int64_t> runs = 0;
  std::atomic<int> verdict = kAskAtNextStep;  // The result of the last check.
};

}  // namespace hvd::tf
