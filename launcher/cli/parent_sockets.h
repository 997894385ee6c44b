// Carries encrypted connections for the Python program that started this process, so that Python
// needs no listener or TLS of its own. horovod/runner/channel.py is the other side.
//
// In both modes the secret is in HOROVOD_RUN_SECRET, and stdout is a Unix socket. Over that the
// parent gets a further Unix socket for each connection, which carries its plain text.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hvd::launcher {

inline constexpr std::string_view kListenArgument = "--listen-for-parent";
inline constexpr std::string_view kConnectArgument = "--connect-for-parent";

// Takes "ADDRESS,...", the addresses that clients will dial. Writes the port to stdout, and then
// carries connections until stdin has input or closes, and their last bytes are sent. Returns the
// exit status.
int listen_for_parent(const std::vector<std::string>& arguments);

// Takes "ADDRESS,... PORT", and carries one connection until it ends. Returns the exit status.
int connect_for_parent(const std::vector<std::string>& arguments);

}  // namespace hvd::launcher
