#include "launcher/plan/program.h"

#include <algorithm>

#include "common/variables.h"

namespace hvd::launcher {
namespace {

void set_all(Environment& environment, const Environment::Variables& values) {
  for (const auto& [name, value] : values) environment.set(name, value);
}

void set_default(Environment& environment, std::string_view name, std::string value) {
  if (!environment.text(name)) environment.set(name, std::move(value));
}

}  // namespace

Environment user_environment(const Options& options, Environment inherited) {
  set_all(inherited, options.exported);
  set_all(inherited, options.assigned);
  return inherited;
}

Program plan_program(const Options& options, const Environment& inherited, std::string directory,
                     const Meeting& meeting) {
  Environment environment = user_environment(options, inherited);
  environment.set(variables::kSize, std::to_string(options.process_count));
  environment.set(variables::kRendezvousAddress, meeting.address);
  environment.set(variables::kRendezvousPort, std::to_string(meeting.port));
  environment.set(variables::kSecret, meeting.secret);
  environment.set("HOROVOD_CONTROLLER", "gloo");
  environment.set("HOROVOD_CPU_OPERATIONS", "gloo");
  environment.set("HOROVOD_GLOO_IFACE", meeting.interface);
  set_default(environment, "NCCL_SOCKET_IFNAME", meeting.interface);
  environment.set("PYTHONUNBUFFERED", "1");  // Output goes to a pipe, where Python would hold it.
  return {.command = options.command,
          .directory = std::move(directory),
          .variables = environment.variables(),
          .assigned = options.assigned};
}

Environment rank_environment(const Program& program, const HostLayout& host, const Placement& place,
                             int cores) {
  const int local_size = static_cast<int>(host.ranks.size());
  Environment environment(program.variables);
  environment.set(variables::kHostname, host.name);
  environment.set(variables::kRank, std::to_string(place.rank));
  environment.set("HOROVOD_LOCAL_RANK", std::to_string(place.local_rank));
  environment.set("HOROVOD_LOCAL_SIZE", std::to_string(local_size));
  environment.set("HOROVOD_CROSS_RANK", std::to_string(place.cross_rank));
  environment.set("HOROVOD_CROSS_SIZE", std::to_string(place.cross_size));
  // Otherwise every rank starts a thread per core, and they slow each other down.
  set_default(environment, "OMP_NUM_THREADS", std::to_string(std::max(1, cores / local_size)));
  set_all(environment, program.assigned);
  return environment;
}

}  // namespace hvd::launcher
