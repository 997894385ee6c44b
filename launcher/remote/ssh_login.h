// Runs a command on a host through libssh2, as ssh would, or reports that the ssh program is
// needed.
#pragma once

#include <string>
#include <variant>

#include "common/deadline.h"
#include "common/descriptor.h"
#include "launcher/remote/commands.h"
#include "launcher/remote/start_failure.h"

namespace hvd::launcher {

// libssh2 cannot log in. Nothing was started, and the descriptors are untouched.
struct NeedsSshProgram {
  std::string reason;
  Words command_line;
};

// A StartFailure is final: the host is unreachable, or its key is rejected.
using SshOutcome = std::variant<ExitStatus, StartFailure, NeedsSshProgram>;

// Blocks until the command has ended, or the other end of `stream` is closed. The deadline is for
// logging in.
SshOutcome run_over_ssh(const Route& route, const std::string& command, Deadline deadline,
                        const Descriptor& stream, const Descriptor& errors);

}  // namespace hvd::launcher
