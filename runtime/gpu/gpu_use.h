// Orders one operation on a GPU against the stream of its caller, in both directions.
#pragma once

#include "backends/gpu/gpu.h"

namespace hvd {

// It belongs to whoever the operation belongs to.
class GpuUse {
 public:
  // The input is all that `stream` holds now.
  GpuUse(Gpu& gpu, cuda::Stream stream) : gpu_(&gpu), stream_(stream), ready_(gpu.record(stream)) {}

  Gpu& gpu() const { return *gpu_; }

  // Before and after the work that touches its buffers is queued on our stream.
  void await_input() const { gpu_->make_wait(gpu_->stream(), ready_); }
  void set_done(GpuEvent done) { done_ = std::move(done); }

  // Once the operation has finished, or has failed.
  void hold_back_caller() const {
    if (done_) gpu_->make_wait(stream_, done_);
  }

 private:
  Gpu* gpu_;
  cuda::Stream stream_;
  GpuEvent ready_;
  GpuEvent done_;
};

}  // namespace hvd
