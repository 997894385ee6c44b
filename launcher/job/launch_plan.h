// All that is decided before any host is contacted. A job, --dry-run and --check-hosts share it.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "common/log.h"
#include "launcher/agent/protocol.h"
#include "launcher/remote/route.h"
#include "rendezvous/endpoint.h"

namespace hvd::launcher {

// Hosts are known by their position in `layout` and `routes`.
struct LaunchPlan {
  Options options;
  Environment inherited;
  std::string directory;
  Layout layout;
  std::vector<Route> routes;
  Binding binding = Binding::kNone;
  std::chrono::seconds start_limit{};
  Log log;

  // Bad input throws. For --check-hosts, the layout has every host, with one rank.
  static LaunchPlan make(const Options& options);

  // Where the rendezvous server listens, and the addresses at which agents should look for it.
  Endpoint server_endpoint() const;
  std::vector<std::string> server_addresses() const;

  // `address` is the one that works from that host.
  Program program_for(int host, const std::string& address, std::uint16_t port,
                      const std::string& secret) const;
  order::Start start_order(int host, Program program) const;
};

}  // namespace hvd::launcher
