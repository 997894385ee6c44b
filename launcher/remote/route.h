// Decides how each host's agent is started: locally, by SSH, by srun or by another remote shell.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/environment.h"
#include "launcher/plan/layout.h"
#include "launcher/plan/options.h"

namespace hvd::launcher {

enum class Transport : std::uint8_t { kLocal, kSsh, kSrun, kShell };

struct Route {
  Transport transport = Transport::kLocal;
  std::string host;
  std::string user;
  RemoteOptions remote;  // For kShell, `shell` is filled in wherever it came from.
  // PBS sends a remote task's output to the job's log, so we cannot read the agent's stdout.
  bool is_mute = false;
  // The remote shell is the scheduler's, which the user did not choose and the site may not allow.
  bool falls_back_to_ssh = false;
  std::vector<std::string> srun_options;

  bool is_local() const { return transport == Transport::kLocal; }
  // "user@host", or the host alone.
  std::string destination() const;
  // Continues the sentence "the agent starts ...".
  std::string describe() const;
};

// Returns a route for each host of `layout`. It queries DNS, but contacts no host.
std::vector<Route> plan_routes(const Options& options, const Layout& layout,
                               const Environment& environment);

bool are_all_local(const std::vector<Route>& routes);

}  // namespace hvd::launcher
