// Passes an open file to other ranks of this host, over an authenticated abstract Unix socket.
#pragma once

#include <memory>
#include <string>
#include <thread>

#include "common/descriptor.h"
#include "common/log.h"
#include "common/patience.h"
#include "rendezvous/gate.h"
#include "rendezvous/secret.h"

namespace hvd {

// Sends the file to every client that authenticates, from a background thread.
class Handover {
 public:
  Handover(Descriptor file, const Secret& secret, const Log& log);
  Handover(const Handover&) = delete;
  Handover& operator=(const Handover&) = delete;
  ~Handover();

  const std::string& socket_name() const { return socket_name_; }

 private:
  Descriptor file_;
  std::string socket_name_;
  std::unique_ptr<asio::io_context> loop_;
  Gate gate_;
  std::thread thread_;
};

Descriptor fetch_file(const std::string& socket_name, const Secret& secret,
                      const Patience& patience);

}  // namespace hvd
