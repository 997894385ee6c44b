// Opens authenticated connections for the Python program that started this process, so that Python
// needs no listener or handshake of its own. horovod/runner/channel.py is the other side.
//
// In both modes the secret is in HOROVOD_RUN_SECRET, and stdout is a Unix socket. Each connection
// is passed over that socket once both ends have proved the secret.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hvd::launcher {

inline constexpr std::string_view kListenArgument = "--listen-for-parent";
inline constexpr std::string_view kConnectArgument = "--connect-for-parent";

// Takes "ADDRESS,...", the addresses that clients will dial. Writes the port to stdout, and then
// passes on each connection until stdin closes. Returns the exit status.
int listen_for_parent(const std::vector<std::string>& arguments);

// Takes "ADDRESS,... PORT", and passes on one connection. Returns the exit status.
int connect_for_parent(const std::vector<std::string>& arguments);

}  // namespace hvd::launcher
