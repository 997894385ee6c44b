// Turns the operations send and recv into the untyped requests of PointToPoint.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "backends/point_to_point/point_to_point.h"
#include "runtime/engine/operation_queue.h"
#include "runtime/engine/tensor_request.h"
#include "runtime/timeline/recorder.h"

namespace hvd {

class GpuContext;

class PointToPointQueue final : public OperationQueue, private TensorRequest::Observer {
 public:
  PointToPointQueue(const Group& everybody, bool allow_shared_memory, GpuContext& gpu,
                    Timeline& timeline);
  ~PointToPointQueue() override;

  void submit(Operation& operation) override;
  bool wait(const Operation& operation, Deadline deadline) override;
  bool poll(const Operation& operation) override;
  QueueActivity activity();
  QueueUsage usage();

  void on_generation_end(const GenerationEnd& ending) { backend_.on_generation_end(ending); }
  // Fails what has not finished. Sends that have finished still arrive.
  void stop();

 private:
  void report_interruption(const Operation& operation);
  void note_transfer(Operation& operation) override;
  void finish(Operation& operation, const Error* error) override;

  Session* session_;
  int rank_;
  Recorder recorder_;
  std::atomic<bool> is_stopping_ = false;

  // Guards the log, the count, and the operations' is_finished. It is taken after the backend's
  // mutex.
  std::mutex mutex_;
  std::condition_variable finished_;
  OperationLog log_;
  int moving_count_ = 0;

  PointToPoint backend_;
};

}  // namespace hvd
