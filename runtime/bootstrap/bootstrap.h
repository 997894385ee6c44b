// Finds the job that this process belongs to, and its rendezvous server.
//
// Under horovodrun, environment variables give both. Otherwise rank 0 hosts the server, and sends
// its address to the other ranks.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "backends/interface/group.h"
#include "rendezvous/server.h"
#include "runtime/bootstrap/address_exchange.h"
#include "runtime/bootstrap/settings.h"

namespace hvd {

// The rendezvous server of a job that has no horovodrun, on a thread of its rank 0.
class HostedServer {
 public:
  HostedServer(const Endpoint& endpoint, const Secret& secret, int job_size,
               const Settings& settings);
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

// A group of processes that the program has formed itself, such as an MPI communicator.
struct ProgramCommunicator {
  int rank = 0;
  int size = 1;
  Broadcast broadcast;
};

// The arguments of init. At most one of `ranks` and `communicator` is set.
struct JoinRequest {
  std::vector<int> ranks;
  std::optional<ProgramCommunicator> communicator;
  std::string agreement;
  InterruptCheck check;
};

// There is one for each process, since a hosted server outlives a shutdown. Not thread-safe.
class Bootstrap {
 public:
  Settings prepare(const Environment& environment, const JoinRequest& request);
  // Call it when the attempt to join has succeeded or failed.
  void conclude(bool has_joined);
  // Call it last, at a successful exit.
  void serve_to_the_end();

 private:
  struct ServerHandle {
    RendezvousAddress address;
    std::unique_ptr<HostedServer> server;  // On rank 0.
    std::optional<AddressFile> file;       // On rank 0, until all have read it.
  };
  class ServerFinder;

  std::map<std::vector<int>, ServerHandle> servers_;  // By Settings::members.
  std::optional<std::vector<int>> untried_;
  ServerHandle communicator_server_;
  std::shared_ptr<TimelineWriter> timeline_writer_;  // It outlives every init, and every server.
};

}  // namespace hvd
