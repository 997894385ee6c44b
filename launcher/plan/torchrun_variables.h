// The variables of torchrun, by which the ranks of a torch.distributed script find each other.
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

// Whether the ranks get them. Those of an elastic job do not, since their numbers change.
bool has_torchrun_variables(const Options& options, const Environment& environment);

// What is known only once rank 0's host has answered.
struct TorchrunPlace {
  std::string master_address;
  std::uint16_t master_port = 0;
  int host = 0;
  int host_count = 0;
  bool is_on_one_machine = false;
};

// On the launcher's host. A MASTER_ADDR or MASTER_PORT that the user has chosen stays.
void add_torchrun_place(Program& program, const Options& options, const TorchrunPlace& place);

// On the rank's host. It removes what an outer launcher has left, in an elastic job too.
void add_torchrun_rank(Environment& environment, const HostLayout& host, const Placement& place);

}  // namespace hvd::launcher
