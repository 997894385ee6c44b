// Runs a command on a host through libssh2, on a machine that has no ssh program.
//
// Where that program exists, libssh2 is never tried first. It knows fewer ways to log in, and sshd
// locks out a client after a few failed logins.
#pragma once

#include <string>
#include <variant>

#include "common/deadline.h"
#include "common/descriptor.h"
#include "launcher/remote/start_failure.h"

namespace hvd::launcher {

using SshOutcome = std::variant<ExitStatus, StartFailure>;

// Uses OpenSSH's default files, and reads no configuration. Blocks until the command has ended, or
// the other end of `stream` is closed. The deadline is for logging in.
SshOutcome run_by_libssh2(const Route& route, const std::string& command, Deadline deadline,
                          const Descriptor& stream, const Descriptor& errors);

}  // namespace hvd::launcher
