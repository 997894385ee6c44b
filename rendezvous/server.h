// The job's rendezvous server: the roster and the store behind one authenticated TCP port.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "common/log.h"
#include "rendezvous/endpoint.h"
#include "rendezvous/secret.h"

namespace asio {
class io_context;
}

namespace hvd {

// Belongs to the thread that runs `loop`, which must block or ignore SIGPIPE. It keeps the loop
// busy until it is destroyed.
class Server {
 public:
  Server(asio::io_context& loop, const Endpoint& endpoint, const Secret& secret, int job_size,
         const Log& log);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  std::uint16_t port() const;

  // Reports the end of a rank's process, so that nobody waits for it. `how` continues the
  // sentence "rank 2 on node1 ...", as in "exited with status 7".
  void rank_exited(int rank, const std::string& host, const std::string& how);

  // Whether any rank is in a job, and has neither left nor vanished.
  bool has_members() const;

  // The rank that first left the job that `rank` is in: by shutting down, failing or dying. Its
  // peers then get errors and may exit before it does, so its own exit is the better explanation.
  std::optional<int> first_to_leave(int rank) const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace hvd
