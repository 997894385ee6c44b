#include "launcher/agent/whereabouts.h"

#include <fmt/core.h>
#include <sys/socket.h>

#include <sstream>

#include "common/error.h"
#include "rendezvous/endpoint.h"

namespace hvd::launcher {

std::string Whereabouts::write() const {
  return fmt::format("{} {} {}", server_address, own_address, spare_port);
}

Whereabouts Whereabouts::read(const std::string& text) {
  Whereabouts whereabouts;
  std::istringstream words(text);
  if (!(words >> whereabouts.server_address >> whereabouts.own_address >> whereabouts.spare_port)) {
    throw Error(ErrorKind::kProtocol, "it did not say where it is");
  }
  return whereabouts;
}

Descriptor reserve_port() {
  const Endpoint any = Endpoint::any();
  Descriptor socket = any.open_socket();
  const int on = 1;
  // In this order, since with the option the kernel may pick a port that another job has reserved.
  if (::bind(socket.get(), any.address(), any.length()) != 0 ||
      ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0) {
    throw system_error("reserve a port for MASTER_PORT");
  }
  return socket;
}

}  // namespace hvd::launcher
