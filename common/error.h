// The one exception type that crosses layers.
#pragma once

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace hvd {

enum class ErrorKind : std::uint8_t {
  kInvalidArgument,  // The caller's own input is wrong; nothing was started.
  kNotInitialized,
  kMismatch,     // Ranks disagree on one operation; the job stays usable.
  kShutDown,     // A rank left the job cleanly.
  kJobFailed,    // The job cannot go on, and the message gives the first cause.
  kRemoved,      // An elastic job has no place for this process any more.
  kInterrupted,  // The caller gave up a wait.
  kTransport,    // A connection broke. The rendezvous server may know the root cause.
  kProtocol,     // A peer sent a malformed message.
  kSystem,       // A system call failed.
};

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, int code = 0)
      : std::runtime_error(message), kind_(kind), code_(code) {}

  ErrorKind kind() const { return kind_; }
  // The errno of a failed system call, or 0.
  int code() const { return code_; }

 private:
  ErrorKind kind_;
  int code_;
};

// The message is "cannot <action>: <the description of code>".
Error system_error(std::string_view action, int code = errno);

}  // namespace hvd
