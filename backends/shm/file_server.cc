#include "backends/shm/file_server.h"

#include <utility>

#include "net/blocking_io.h"
#include "net/dial.h"
#include "net/endpoint.h"

namespace hvd {

FileServer::FileServer(Descriptor file, const Secret& secret, const Log& log)
    : file_(std::move(file)),
      socket_name_("hvd-" + random_text(32)),
      listener_("hvd-shm-listen", Endpoint::abstract(socket_name_), secret, log,
                [this](const Descriptor& socket) { send_descriptor(socket, file_.get()); }) {}

Descriptor fetch_file(const std::string& socket_name, const Secret& secret,
                      const WaitLimit& wait_limit) {
  const Descriptor socket = dial(Endpoint::abstract(socket_name), secret, wait_limit);
  return receive_descriptor(socket, wait_limit);
}

}  // namespace hvd
