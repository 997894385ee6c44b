// The entry points that TensorFlow and horovod/tensorflow/library.py call.
#include <string>

#include "collectives.h"
#include "definitions.h"
#include "fault.h"
#include "old_versions.h"
#include "queries.h"
#include "step.h"
#include "xla.h"

#define HVD_TF_EXPORT extern "C" __attribute__((visibility("default")))

namespace hvd::tf {
namespace {

// tf.load_op_library makes Python functions of the ops that are registered while it loads us.
const std::optional<Fault> kLoadFault = fault_of(register_definitions);

}  // namespace
}  // namespace hvd::tf

// Returns why this TensorFlow cannot be used, or null. Only the first call registers anything.
HVD_TF_EXPORT const char* hvd_tensorflow_register_kernels(int stages_gpu_tensors,
                                                          int minor_version) {
  using namespace hvd::tf;
  static const std::optional<Fault> fault = kLoadFault ? kLoadFault : fault_of([&] {
    if (api().new_async_kernel == nullptr) load_old_abi(minor_version);
    register_collectives(Placement::kCpu);
    register_collectives(stages_gpu_tensors != 0 ? Placement::kStagedGpu : Placement::kGpu);
    register_queries("CPU");
    register_queries("GPU");
  });
  return fault ? fault->what() : nullptr;
}

// Returns 0 if this TensorFlow's XLA cannot call us.
HVD_TF_EXPORT int hvd_tensorflow_register_custom_calls() {
  return hvd::tf::register_custom_calls() ? 1 : 0;
}

HVD_TF_EXPORT void hvd_tensorflow_set_replica_check(hvd::tf::ReplicaCheck check) {
  hvd::tf::set_replica_check(check);
}

// Returns 0 if the broadcasts in place cannot run in this TensorFlow.
HVD_TF_EXPORT int hvd_tensorflow_reaches_variables() {
  return hvd::tf::api().reaches_variables() ? 1 : 0;
}
