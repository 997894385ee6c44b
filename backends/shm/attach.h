// Sets up one shared memory segment for a group whose members are all on one host.
#pragma once

#include <memory>
#include <string>

#include "backends/interface/group.h"
#include "backends/shm/shm_backend.h"
#include "common/deadline.h"
#include "common/descriptor.h"
#include "common/log.h"
#include "net/listener.h"
#include "net/secret.h"

namespace hvd {

// Passes an open file to other ranks of this host, over an authenticated abstract Unix socket.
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

struct ShmAttempt {
  std::unique_ptr<ShmBackend> backend;
  std::string refusal;  // Why there is no backend.
};

// Either every member gets a backend, or all get the same reason for the failure.
ShmAttempt attach_shared_memory(const Group& group, Segment::Shape shape,
                                const InterruptCheck& check);

}  // namespace hvd
