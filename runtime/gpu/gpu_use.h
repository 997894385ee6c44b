// Orders a GPU operation after its caller's stream, and tracks it until it has run.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <span>

#include "backends/gpu/gpu_stream.h"
#include "common/deadline.h"

namespace hvd {

class GpuUse;

// Work that is queued at once, such as a fused batch. Any thread may query its progress.
class GpuLaunch : public std::enable_shared_from_this<GpuLaunch> {
 public:
  // `gpu` is null on a rank that takes part without one.
  explicit GpuLaunch(Gpu* gpu) : gpu_(gpu) {}

  // Calls `work`, which queues on `stream`. That work runs after the inputs of `uses` are ready.
  void run(GpuStream* stream, std::span<GpuUse* const> uses, const std::function<void()>& work);

  Gpu* gpu() const { return gpu_; }
  // These two ask the driver, and throw its errors.
  bool has_started();
  bool has_finished();
  GpuEvent end();

  // Set once the launch is known to have finished before any abort.
  std::atomic<bool> is_sound = false;

 private:
  Gpu* const gpu_;
  std::mutex mutex_;  // Guards the members below.
  bool is_queued_ = false;
  GpuEvent start_;
  GpuEvent end_;
};

// One operation's use of a GPU. Only the thread that owns the operation may call it.
class GpuUse {
 public:
  // The input is ready once the work that is now in `stream` has run.
  GpuUse(Gpu& gpu, cuda::Stream stream) : gpu_(&gpu), stream_(stream), ready_(gpu.record(stream)) {}

  Gpu& gpu() const { return *gpu_; }
  Clock::duration age() const { return Clock::now() - start_time_; }
  // The last launch that used its buffers, or null.
  GpuLaunch* launch() const { return launch_.get(); }

  // Null until its launch begins.
  const GpuStream* runs_on() const { return runs_on_; }

  // Call it after the caller's allocator has returned a result, which may be ordered on the public
  // stream.
  void await_allocation() const;
  // Makes the caller's stream wait for the operation. Call it once that has finished or failed.
  void hold_back_caller() const;

 private:
  friend class GpuLaunch;

  Gpu* gpu_;
  cuda::Stream stream_;
  GpuEvent ready_;
  Clock::time_point start_time_ = Clock::now();
  const GpuStream* runs_on_ = nullptr;
  std::shared_ptr<GpuLaunch> launch_;
};

}  // namespace hvd
