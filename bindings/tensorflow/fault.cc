#include "fault.h"

namespace hvd::tf {

Owned<TF_Status> Fault::to_status(std::string_view op_type) const {
  Owned<TF_Status> status(api().new_status());
  api().set_status(status.get(), code_, (std::string(op_type) + " failed: " + what()).c_str());
  return status;
}

// XLA drops the error code, so horovod/tensorflow/elastic.py recognises a failed job by the text in
// brackets.
void check(hvd_status status) {
  if (status == HVD_OK) return;
  const std::string message = hvd_last_error();
  switch (status) {
    case HVD_ERROR_INVALID_ARGUMENT:
      throw Fault(kInvalidArgument, message);
    case HVD_ERROR_MISMATCH:
    case HVD_ERROR_NOT_INITIALIZED:
      throw Fault(kFailedPrecondition, message);
    case HVD_ERROR_SHUT_DOWN:
      throw Fault(kUnknown, message + " [Horovod job ended]");
    case HVD_ERROR_JOB_FAILED:
      throw Fault(kUnknown, message + " [Horovod job failed]");
    default:
      throw Fault(kInternal, message);
  }
}

void Status::check() const {
  if (const Code code = api().code_of(get()); code != kOk) {
    throw Fault(code, api().message_of(get()));
  }
}

}  // namespace hvd::tf
