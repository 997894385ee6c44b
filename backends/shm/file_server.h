// Passes an open file to other ranks of this host, over an authenticated abstract Unix socket.
#pragma once

#include <string>

#include "common/deadline.h"
#include "common/descriptor.h"
#include "common/log.h"
#include "net/listener.h"
#include "net/secret.h"

namespace hvd {

// Sends the file to every client that authenticates, from a background thread.
class FileServer {
 public:
  FileServer(Descriptor file, const Secret& secret, const Log& log);

  const std::string& socket_name() const { return socket_name_; }

 private:
  Descriptor file_;
  std::string socket_name_;
  BackgroundListener listener_;
};

Descriptor fetch_file(const std::string& socket_name, const Secret& secret,
                      const WaitLimit& wait_limit);

}  // namespace hvd
