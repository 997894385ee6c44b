// Turns the operations send and recv into the untyped requests of PointToPoint.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "backends/point_to_point/point_to_point.h"
#include "runtime/engine/operation_queue.h"

namespace hvd {

class GpuContext;

class PointToPointQueue final : public OperationQueue {
 public:
  PointToPointQueue(const Group& everybody, bool allow_shared_memory, GpuContext& gpu);
  ~PointToPointQueue() override;

  void submit(Operation& operation) override;
  bool wait(const Operation& operation, Deadline deadline) override;
  bool poll(const Operation& operation) override;
  QueueActivity activity();

  void on_generation_end(const GenerationEnd& ending) { backend_.on_generation_end(ending); }
  // Fails what has not finished. Sends that have finished still arrive.
  void stop();

 private:
  void report_interruption(const Operation& operation);
  void finish(Operation& operation, const Error* error);

  Session* session_;
  int rank_;
  std::atomic<bool> is_stopping_ = false;

  // Guards the log, and the operations' is_finished. It is taken after the backend's mutex.
  std::mutex mutex_;
  std::condition_variable finished_;
  OperationLog log_;

  PointToPoint backend_;
};

}  // namespace hvd
