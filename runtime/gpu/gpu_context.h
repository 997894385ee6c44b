// The state that all GPU work of one rank shares. It loads no library until the first GPU
// operation.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>

#include "backends/gpu/communicator.h"
#include "backends/gpu/gpus.h"
#include "backends/gpu/launch_order.h"
#include "runtime/bootstrap/settings.h"
#include "runtime/gpu/gpu_use.h"
#include "runtime/gpu/watchdog.h"

namespace hvd {

// The facts that decide whether a rank's GPU can share an NCCL communicator with others.
struct GpuProfile {
  int rank = 0;  // Its rank in the job.
  std::string identity;
  int nccl_version = 0;  // 0 if it has no NCCL.
  std::string nccl_finding;
  std::string kernel_refusal;
};
inline auto fields_of(GpuProfile& it) {
  return std::tie(it.rank, it.identity, it.nccl_version, it.nccl_finding, it.kernel_refusal);
}

// Any thread may call it.
class GpuContext {
 public:
  // `session` is null in a process without a job.
  GpuContext(const Settings& settings, int rank, Session* session);

  Gpus& gpus() { return *gpus_; }
  LaunchOrder& order() { return order_; }
  Communicators& communicators() { return communicators_; }
  GpuWatchdog& watchdog() { return watchdog_; }

  // Throws an Error of kind kInvalidArgument if the device or the stream cannot be used.
  std::shared_ptr<GpuUse> use(int device, cuda::Stream stream);
  // The GPU of this rank's latest operation in this job, or null.
  Gpu* last_used();

  GpuProfile profile_of(Gpu& gpu);
  // Returns why these ranks cannot form a communicator, or nothing. The first of them logs that
  // once.
  std::string find_nccl_obstacle(std::span<const GpuProfile> profiles);
  // Returns whether all these ranks have our kernels. If not, the first of them logs that once.
  bool have_kernels(std::span<const GpuProfile> profiles);
  std::shared_ptr<Communicator> connect(int owner, const Gpu& gpu, const nccl::UniqueId& id,
                                        int rank, int size);
  nccl::UniqueId make_id(const Gpu& gpu);

  // Calls GpuLaunch::run, and registers the launch with the watchdog.
  void launch(int process_set, Wait wait, GpuStream* stream, std::span<GpuUse* const> uses,
              const std::function<void()>& work);

  // Waits until the GPU has run a launched operation, or the job has failed. With asynchronous
  // completion it does not wait. Returns false at the deadline.
  bool await(const GpuUse& use, Deadline deadline);
  // Call it after await(). It throws if the output may be garbage.
  void conclude(const GpuUse& use);
  // Waits for all that has been launched. Throws if a failure may have cut some of it short.
  void synchronize();

  void on_generation_end(const GenerationEnd& ending);
  // Like synchronize(), but it fails the job instead of throwing.
  void drain() noexcept;
  // Fails the job, which aborts every kernel. `fault` continues the sentence "rank 2 on node1 ...".
  void fail(const Error& fault);

 private:
  std::set<Gpu*> used_gpus();
  void give_notice(std::span<const GpuProfile> profiles, const std::string& text);
  std::string describe(int rank) const;

  const Settings settings_;
  const std::shared_ptr<Gpus> gpus_;
  const int rank_;
  Session* const session_;
  LaunchOrder order_;
  Communicators communicators_;

  std::mutex mutex_;
  std::set<Gpu*> used_;
  Gpu* last_used_ = nullptr;

  GpuWatchdog watchdog_;
};

}  // namespace hvd
