// Carries errors between the library's statuses, C++ exceptions and TensorFlow's statuses.
#pragma once

#include <hvd.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "c_api.h"

namespace hvd::tf {

class Fault : public std::runtime_error {
 public:
  Fault(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}

  Code code() const { return code_; }
  // Its message begins with the op's type.
  Owned<TF_Status> to_status(std::string_view op_type) const;

 private:
  Code code_;
};

// Throws this thread's last error of the library, unless the status is HVD_OK.
void check(hvd_status status);

// The status argument of one of TensorFlow's functions.
class Status {
 public:
  TF_Status* get() const { return status_.get(); }
  void check() const;

 private:
  Owned<TF_Status> status_{api().new_status()};
};

// No exception may reach TensorFlow or the library.
template <typename Action>
std::optional<Fault> fault_of(const Action& action) noexcept {
  try {
    action();
    return std::nullopt;
  } catch (const Fault& fault) {
    return fault;
  } catch (const std::exception& error) {
    return Fault(kInternal, error.what());
  }
}

}  // namespace hvd::tf
