// Sets torchrun's variables, by which the ranks of a torch.distributed script find each other.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/environment.h"
#include "launcher/plan/layout.h"
#include "launcher/plan/options.h"
#include "launcher/plan/program.h"

namespace hvd::launcher {

inline constexpr std::string_view kTorchrunVariable = "HOROVOD_TORCHRUN_VARIABLES";

// Whether the ranks get these variables. Those of an elastic job do not, since their ranks change.
bool has_torchrun_variables(const Options& options, const Environment& environment);

// The values that are known only once rank 0's host is ready.
struct TorchrunPlace {
  std::string master_address;
  std::uint16_t master_port = 0;
  int host = 0;
  int host_count = 0;
  bool is_on_one_machine = false;
};

// Runs in the launcher. Keeps a MASTER_ADDR or MASTER_PORT that the user has set.
void add_torchrun_place(Program& program, const Options& options, const TorchrunPlace& place);

// Runs in the agent. It also removes the variables of an outer launcher, even in an elastic job.
void add_torchrun_rank(Environment& environment, const HostLayout& host, const Placement& place);

}  // namespace hvd::launcher
