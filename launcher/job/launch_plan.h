// All that is decided before any host is contacted. A job, --dry-run and --check-hosts share it.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "common/log.h"
#include "launcher/agent/protocol.h"
#include "launcher/remote/route.h"
#include "net/endpoint.h"

namespace hvd::launcher {

// A host is identified by its index in `layout` and `routes`. Both are empty until hosts are
// discovered.
struct LaunchPlan {
  Options options;
  Environment inherited;
  std::string directory;
  Layout layout;
  std::vector<Route> routes;
  MpiWorld mpi_world;
  Binding binding = Binding::kNone;
  std::chrono::seconds start_limit{};
  std::chrono::seconds silence_limit{};
  // Zero means never. These apply to waits in MPI; the ranks read the same variables for their own
  // waits.
  std::chrono::seconds stall_warning{};
  std::chrono::seconds stall_shutdown{};
  LogLevel log_level = LogLevel::kWarning;
  Log log;

  // Bad input throws. For --check-hosts, the layout has every host, with one rank.
  static LaunchPlan make(const Options& options);

  // Where the rendezvous server listens, and the addresses at which agents should look for it.
  Endpoint server_endpoint() const;
  std::vector<std::string> server_addresses() const;

  bool is_on_one_machine() const { return !routes.empty() && are_all_local(routes); }

  // `address` is the server's address as the route's host reaches it.
  Program program_for(const Route& route, const std::string& address, std::uint16_t port,
                      const std::string& secret) const;
  // The order that starts all ranks of `host`.
  order::Start start_order(const HostLayout& host, Program program) const;
};

}  // namespace hvd::launcher
