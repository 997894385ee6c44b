// The agent's greeting, and the TCP connection that it opens to the launcher when the remote shell
// has no stdin.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "net/tls.h"

namespace hvd::launcher {

// The greeting is a line of text, so that it can be found among the output of login scripts. Its
// format never changes, so that any two versions can tell that they differ.
struct Hello {
  std::string version;
  std::string fingerprint;  // Of the agent's key, if it encrypts its connection.
  bool calls_back = false;
};

// The release and its protocol version, which must be the same at both ends.
std::string agent_version();

std::optional<Hello> parse_hello(std::string_view line);

// The launcher writes this to the agent's stdin. If it arrives, the agent need not connect back.
inline constexpr std::string_view kStdinProbe = "\n";

// Sends the greeting, and returns when stdin and stdout are connected to the launcher.
//
// `arguments` are empty if the connection is private already: on the launcher's machine, or in SSH.
// Otherwise they are "FINGERPRINT [ADDRESS,... PORT [SECRET_FILE]]": the fingerprint of the
// launcher's key, and where to connect back. All frames must then pass through the returned TLS.
std::optional<Tls> contact_launcher(const std::vector<std::string>& arguments);

}  // namespace hvd::launcher
