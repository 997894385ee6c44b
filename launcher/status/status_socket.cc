#include "launcher/status/status_socket.h"

#include <fmt/core.h>
#include <sys/socket.h>
#include <unistd.h>

#include <set>

#include "launcher/plan/input_text.h"
#include "launcher/system/descriptors.h"
#include "rendezvous/endpoint.h"
#include "rendezvous/handshake.h"
#include "rendezvous/secret.h"

namespace hvd::launcher {
namespace {

std::string name_prefix() {
  return fmt::format("hvd-status-{}-{}-", kProtocolVersion, ::geteuid());
}

}  // namespace

// The name is random, so that nobody can take it first.
Descriptor listen_for_status_requests() {
  return Endpoint::abstract(name_prefix() + random_text(16)).listen();
}

std::vector<std::string> list_status_sockets() {
  const std::string table = read_file_or_nothing("/proc/net/unix");
  const std::string mark = " @" + name_prefix();
  std::set<std::string> names;  // A set, since each open connection repeats its listener's name.
  for (const std::string_view line : split_at(table, '\n')) {
    const std::size_t found = line.find(mark);
    if (found != std::string_view::npos) names.emplace(line.substr(found + 2));
  }
  return {names.begin(), names.end()};
}

std::optional<int> own_process_at(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) return std::nullopt;
  return peer.uid == ::geteuid() ? std::optional(peer.pid) : std::nullopt;
}

}  // namespace hvd::launcher
