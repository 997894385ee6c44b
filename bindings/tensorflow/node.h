// One node of a graph, or one kind of eager call: what its kernel knows before it runs.
#pragma once

#include <hvd.h>

#include <atomic>
#include <cstdint>
#include <string>

#include "c_api.h"
#include "step.h"

namespace hvd::tf {

// TensorFlow may run one node on several threads at once.
class Node {
 public:
  // Returns null after reporting an error. `op_type` must be a literal.
  static void* create(Construction* construction, const char* op_type, bool is_on_gpu);
  static void destroy(void* node);

  const char* op_type() const { return op_type_; }
  // An eager call has no name of its own, and its caller does nothing but wait.
  bool is_eager() const { return name_.empty(); }
  bool is_on_gpu() const { return is_on_gpu_; }
  const hvd_options& options() const { return options_; }
  std::int32_t root() const { return root_; }
  StepState& step() { return step_; }

  // The name by which ranks match this run. Iterations of a loop may overlap, so each has its own
  // name.
  std::string name_for(Context* context) const;
  // The driver's index of the GPU, which is not TensorFlow's once some devices are hidden.
  std::int32_t find_gpu(Context* context);

 private:
  Node(Construction* construction, const char* op_type, bool is_on_gpu);

  const char* op_type_;
  bool is_on_gpu_;
  std::string name_;
  bool has_stable_frames_ = true;
  hvd_options options_ = HVD_OPTIONS_INIT;
  std::int32_t root_ = 0;
  StepState step_;
  std::atomic<std::int32_t> gpu_ = -1;
};

}  // namespace hvd::tf
