// Why a host's agent did not get ready, and what the user can do about it.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "launcher/remote/route.h"
#include "launcher/system/process.h"

namespace hvd::launcher {

// The exit status of ssh when it fails itself.
inline constexpr int kSshFailure = 255;

// The stages of starting an agent, in order.
enum class Stage : std::uint8_t { kLogin, kAgent, kNetwork };

struct StartFailure {
  Stage stage = Stage::kLogin;
  std::string cause;
  std::string remedy;  // A sentence, without its full stop.

  std::string describe() const { return cause + ". " + remedy; }
};

// Formats a remote shell's output to continue a cause, on one line. Empty if there was no output.
std::string cite_output(std::string_view output);

// Whether sshd closed the connection before its banner, or did not answer in time. It closes them
// at random when more than 10 logins are in progress, which is common on a jump host, and
// temporary.
bool was_turned_away(const Route& route, const ExitStatus& status, std::string_view output,
                     int retries);

// For a remote shell that printed `output` and exited before the agent's greeting.
StartFailure explain_early_end(const Route& route, const ExitStatus& status,
                               std::string_view output);
StartFailure explain_silence(const Route& route, std::chrono::seconds limit,
                             std::string_view output);
StartFailure explain_other_version(std::string_view theirs, std::string_view ours);
StartFailure explain_unreachable_launcher(std::string_view attempts);
// For a process, thread or descriptor that the launcher's own machine has refused.
StartFailure explain_local_limit(const std::string& cause);

// For a host that does not answer on its SSH port.
std::string connection_remedy();
std::string changed_key_remedy(std::string_view known_as);

}  // namespace hvd::launcher
