// Why a host's agent did not get ready, and what the user can do about it.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "launcher/remote/route.h"
#include "launcher/system/exit_status.h"

namespace hvd::launcher {

// In the order in which a host passes them.
enum class Stage : std::uint8_t { kLogin, kAgent, kNetwork };

struct StartFailure {
  Stage stage = Stage::kLogin;
  std::string cause;
  std::string remedy;  // A sentence, without its full stop.

  std::string describe() const { return cause + ". " + remedy; }
};

// Continues a cause with what a remote shell printed, on one line. Empty if it printed nothing.
std::string cite_output(std::string_view output);

// Whether sshd hung up before it said a word, as it does at random when over 10 logins are under
// way. That is common on a jump host, and passes.
bool was_turned_away(const Route& route, const ExitStatus& status, std::string_view output);

// The remote shell ended, having printed `output`, before the agent said a word.
StartFailure explain_early_end(const Route& route, const ExitStatus& status,
                               std::string_view output);
StartFailure explain_silence(const Route& route, std::chrono::seconds limit,
                             std::string_view output);
StartFailure explain_other_version(std::string_view theirs, std::string_view ours);
StartFailure explain_unreachable_launcher(std::string_view attempts);

// For a host that does not answer on its SSH port.
std::string connection_remedy();
std::string changed_key_remedy(std::string_view known_as);

}  // namespace hvd::launcher
