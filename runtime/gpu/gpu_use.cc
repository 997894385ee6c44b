#include "runtime/gpu/gpu_use.h"

namespace hvd {

void GpuLaunch::run(GpuStream* stream, std::span<GpuUse* const> uses,
                    const std::function<void()>& work) {
  const auto record = [&] { return stream == nullptr ? nullptr : stream->record(); };
  const auto mark_queued = [&] {
    const GpuEvent end = record();
    {
      const std::scoped_lock lock(mutex_);
      end_ = end;
      is_queued_ = true;
    }
    if (end && gpu_->public_stream_if_used() != nullptr)
      gpu_->make_wait(gpu_->public_stream(), end);
  };
  for (GpuUse* use : uses) {
    use->runs_on_ = stream;
    use->launch_ = shared_from_this();
    stream->wait_for(use->ready_);
  }
  if (const GpuEvent start = record()) {
    const std::scoped_lock lock(mutex_);
    start_ = start;
  }
  try {
    work();
  } catch (...) {
    mark_queued();  // What was queued still uses the buffers.
    throw;
  }
  mark_queued();
}

bool GpuLaunch::has_started() {
  std::unique_lock lock(mutex_);
  const GpuEvent start = start_;
  lock.unlock();
  return gpu_ == nullptr || (start && gpu_->has_reached(start));
}

bool GpuLaunch::has_finished() {
  if (is_sound) return true;
  std::unique_lock lock(mutex_);
  if (!is_queued_) return false;
  lock.unlock();
  return gpu_ == nullptr || gpu_->has_reached(end_);
}

GpuEvent GpuLaunch::end() {
  const std::scoped_lock lock(mutex_);
  return end_;
}

void GpuUse::await_allocation() const {
  if (cuda::Stream shown = gpu_->public_stream_if_used()) runs_on_->wait_for(gpu_->record(shown));
}

void GpuUse::hold_back_caller() const {
  if (const GpuEvent end = launch_ ? launch_->end() : nullptr) gpu_->make_wait(stream_, end);
}

}  // namespace hvd
