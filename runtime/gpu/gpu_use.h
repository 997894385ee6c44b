// Orders an operation on a GPU against the stream of its caller, and follows it until it has run.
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

// Work that is queued in one go, such as a fused batch. Any thread may ask how far it has got.
class GpuLaunch : public std::enable_shared_from_this<GpuLaunch> {
 public:
  // `gpu` is null on a rank that takes part without one.
  explicit GpuLaunch(Gpu* gpu) : gpu_(gpu) {}

  // Has `work` queue its part on `stream`, behind the inputs of `uses`.
  void run(GpuStream* stream, std::span<GpuUse* const> uses, const std::function<void()>& work);

  Gpu* gpu() const { return gpu_; }
  // These two ask the driver, and throw its errors.
  bool has_started();
  bool has_finished();
  GpuEvent end();

  // Set once it is known to have finished before any abort.
  std::atomic<bool> is_sound = false;

 private:
  Gpu* const gpu_;
  std::mutex mutex_;  // For the rest.
  bool is_queued_ = false;
  GpuEvent start_;
  GpuEvent end_;
};

// It belongs to whoever the operation belongs to.
class GpuUse {
 public:
  // The input is all that `stream` holds now.
  GpuUse(Gpu& gpu, cuda::Stream stream) : gpu_(&gpu), stream_(stream), ready_(gpu.record(stream)) {}

  Gpu& gpu() const { return *gpu_; }
  Clock::duration age() const { return Clock::now() - start_time_; }
  // The last one that has touched its buffers, or null.
  GpuLaunch* launch() const { return launch_.get(); }

  // Null until its launch begins.
  const GpuStream* runs_on() const { return runs_on_; }

  // Call it when the caller's allocator has given a result, which may be in the order of the
  // public stream.
  void await_allocation() const;
  // Makes the caller's stream wait, once the operation has finished or failed.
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
