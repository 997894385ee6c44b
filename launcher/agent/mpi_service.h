// Lets the ranks of one host call MPI_Init and form one MPI world, by serving PMI and PMIx.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/agent/pmi1_server.h"
#include "launcher/agent/pmix_process.h"
#include "launcher/agent/protocol.h"
#include "launcher/system/event_loop.h"
#include "net/listener.h"

namespace hvd::launcher {

// A byte stream on the event loop, for the PMI and PMIx protocols, which do not use our frames.
// Handlers run from the loop, and may destroy the connection.
class Connection {
 public:
  struct Handlers {
    std::function<void(std::string_view bytes)> on_bytes;
    Task on_end;
  };

  Connection(EventLoop& loop, Descriptor socket, Handlers handlers);

  // Never blocks: queues what the kernel does not take now. The data is dropped if the peer is
  // gone.
  void send(std::string_view bytes);

 private:
  void read();
  void write();

  Watch socket_;
  Handlers handlers_;
  std::string unsent_;
};

// Each rank gets a loopback port, which costs nothing more until its MPI library connects. The
// first bytes show the protocol: PMI is answered here, and PMIx is forwarded to a PmixProcess.
//
// Only one process at a time can act as a given rank, so programs that run in sequence each get a
// world.
class MpiService {
 public:
  struct Machine {
    int cores = 0;
    int rank_count = 0;  // Including the ranks of other host names for this machine.
  };

  // `environment` is that of the PmixProcess.
  MpiService(EventLoop& loop, MpiWorld world, HostLayout host, Machine machine,
             Environment environment, std::function<void(const Report&)> send);

  // Opens the rank's port, and adds its address to `environment`.
  void add_rank(int rank, Environment& environment);
  // Ends the fence that the ranks are in.
  void release(const order::MpiRelease& release);

 private:
  enum class Protocol { kUnknown, kPmi1, kPmix };
  struct Caller {
    int rank = 0;
    Protocol protocol = Protocol::kUnknown;
    std::optional<Connection> client;
    std::string unread;
    bool holds_place = false;
    bool is_in_barrier = false;
    std::optional<Pmi1Server> own_world;  // For a second process of the same rank.
    std::optional<Connection> server;     // The connection to the PmixProcess.
  };

  void accept(int rank, Descriptor socket);
  void hear(Caller& caller, std::string_view bytes);
  void identify(Caller& caller);
  void answer_lines(Caller& caller);
  void pass_on(Caller& caller);
  void on_pmix_report(const Report& report);
  void hang_up(const Caller& caller);

  EventLoop* loop_;
  MpiWorld world_;
  HostLayout host_;
  Machine machine_;
  Environment environment_;
  std::function<void(const Report&)> send_;
  std::string pmix_library_;
  std::string pmix_directory_;
  int pmi_id_;

  Pmi1Server pmi1_{world_};
  std::optional<PmixProcess> pmix_;
  std::uint16_t pmix_port_ = 0;        // 0 until the PmixProcess listens.
  std::map<int, Listener> listeners_;  // By rank.
  std::list<Caller> callers_;
};

}  // namespace hvd::launcher
