// Decides by which way each host's agent is started.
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
  RemoteOptions remote;  // With `shell` filled in for kShell, whoever named it.
  // PBS sends a remote task's output to the job's log, so its agent cannot be heard.
  bool is_mute = false;
  std::string step_gpus;  // For srun's --gpus, if it must be told.

  bool is_local() const { return transport == Transport::kLocal; }
  // "user@host", or the host alone.
  std::string destination() const;
  // Continues the sentence "the agent starts ...".
  std::string describe() const;
};

// One for each host of `layout`. It asks the name service, and nobody else.
std::vector<Route> plan_routes(const Options& options, const Layout& layout,
                               const Environment& environment);

bool are_all_local(const std::vector<Route>& routes);

}  // namespace hvd::launcher
