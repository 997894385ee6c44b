// Lets the ranks of one host start MPI as members of the job's world.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>

#include "launcher/agent/protocol.h"
#include "launcher/pmi/connection.h"
#include "launcher/pmi/pmi1_server.h"
#include "launcher/pmi/pmix_process.h"

namespace hvd::launcher {

// Each rank gets a port on loopback, and until one is called that is all the cost. The caller's
// first bytes show its protocol. PMI is answered here, and PMIx is passed on to a PmixProcess.
//
// One process at a time holds a rank's place, so programs that run in turn each get a world.
class MpiService {
 public:
  struct Machine {
    int cores = 0;
    int rank_count = 0;  // With those of other hosts that are only other names for it.
  };

  // `environment` is that of the PmixProcess.
  MpiService(EventLoop& loop, MpiWorld world, HostLayout host, Machine machine,
             Environment environment, std::function<void(const Report&)> send);

  // Opens the rank's port, and tells its `environment`.
  void invite(int rank, Environment& environment);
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
    std::optional<Pmi1Server> own_world;  // For one that found its place taken.
    std::optional<Connection> server;     // The PmixProcess.
  };

  void accept(int rank);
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
  std::uint16_t pmix_port_ = 0;     // Once it listens.
  std::map<int, Watch> listeners_;  // By rank.
  std::list<Caller> callers_;
};

}  // namespace hvd::launcher
