// The rendezvous server of a job that has no horovodrun, on a thread of its rank 0.
#pragma once

#include <cstdint>
#include <memory>
#include <thread>

#include "rendezvous/server.h"

namespace hvd {

class HostedServer {
 public:
  HostedServer(const Endpoint& endpoint, const Secret& secret, int job_size, const Log& log);
  HostedServer(const HostedServer&) = delete;
  HostedServer& operator=(const HostedServer&) = delete;
  ~HostedServer();

  std::uint16_t port() const { return server_.port(); }

  // Rank 0 calls this at its exit. It blocks until every other rank has left, since process sets
  // without rank 0 may still be working, and need to learn of failures.
  void serve_to_the_end();

 private:
  std::unique_ptr<asio::io_context> loop_;
  Server server_;
  std::thread thread_;
};

}  // namespace hvd
