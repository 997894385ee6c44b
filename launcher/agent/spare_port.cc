#include "launcher/agent/spare_port.h"

#include <sys/socket.h>

#include "common/error.h"
#include "rendezvous/endpoint.h"

namespace hvd::launcher {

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
