// Whole runtimes as threads of the test, each with a simulated GPU and a framework's stream on it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "../backends/reference.h"
#include "runtime/api/arguments.h"
#include "runtime/api/runtime.h"
#include "support/local_job.h"

namespace hvd::testing {

using Floats = std::vector<float>;

template <typename T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

// The kinds of machine that a job may find itself on.
struct Machines {
  std::string name = "NCCL";
  std::map<std::string, std::int64_t> options;  // Of the double.
  bool has_nccl = true;
  bool share_a_gpu = false;
  std::string hosts;  // One character per rank names its host. Empty if all share a host.
  bool completes_on_stream = false;
  Tuning tuning;
  std::chrono::seconds stall_shutdown{0};

  bool stages() const { return !has_nccl || share_a_gpu; }
};

// Makes the calling test run once on each kind of machine.
Machines any_machines();

class GpuRank;

// An operation on tensors of one dimension. Their memory is freed as a caching allocator would.
class GpuCall {
 public:
  struct Spec {
    Collective kind = Collective::kAllreduce;
    std::vector<Bytes> inputs;
    DataType type = DataType::kFloat32;
    hvd_reduce_op op = HVD_SUM;
    double prescale = 1;
    double postscale = 1;
    int root = 0;
    std::vector<std::int64_t> send_rows;
    std::string name;
    int process_set = 0;
    bool is_in_place = false;
    bool wait_follows = false;
  };

  // Starts the operation.
  GpuCall(GpuRank& rank, const Spec& spec);
  GpuCall(const GpuCall&) = delete;
  GpuCall& operator=(const GpuCall&) = delete;
  ~GpuCall();

  // Waits as hvd_wait does, and throws the operation's error.
  void wait();
  // Waits, and then reads the outputs on the rank's stream.
  std::vector<Bytes> results();
  Floats floats();
  const Operation& operation() const { return operation_; }
  void* input(std::size_t index) const { return inputs_.at(index); }

 private:
  void* allocate(std::size_t bytes);

  GpuRank* rank_;
  int device_;
  void* stream_;
  std::vector<void*> inputs_;
  std::vector<std::pair<void*, std::size_t>> outputs_;
  std::vector<void*> own_memory_;
  OperationQueue* queue_ = nullptr;
  Operation operation_;
  bool has_waited_ = false;
};

class GpuRank {
 public:
  GpuRank(LocalJob& owner, const Settings& settings, int device_index);

  // Selects the device for later calls.
  void use_device(int index);
  // A blocking allreduce of one number.
  float sum(float value, int process_set = 0);
  // After the barrier, every operation that all ranks had started has been launched.
  void barrier();

  LocalJob* job;
  Runtime runtime;
  int rank;
  int device = 0;
  void* stream = nullptr;
};

// Blocks until a counter of the double has reached `value`.
void await_counter(const char* name, std::int64_t value);

// Counters start at 0. A violation aborts the test, unless the options say otherwise.
void run_gpu_job(int size, const Machines& machines, const std::function<void(GpuRank&)>& body);

}  // namespace hvd::testing
