#include "launcher/remote/route.h"

#include <fmt/core.h>

#include <algorithm>
#include <future>

#include "launcher/system/account.h"
#include "net/interfaces.h"

namespace hvd::launcher {
namespace {

// A name server may take seconds over each name that it does not know.
constexpr std::size_t kParallelLookUps = 32;

// Kubeflow's MPI operator passes its kubexec.sh in this variable. Other values, such as "ssh :
// rsh", use Open MPI's own syntax, and are ignored.
std::string remote_shell(const Options& options, const Environment& environment) {
  if (!options.remote.shell.empty()) return options.remote.shell;
  const std::string agent = environment.text("OMPI_MCA_plm_rsh_agent").value_or("");
  return agent.ends_with("/kubexec.sh") ? agent : "";
}

bool is_here(const HostLayout& host, const Environment& environment) {
  if (!host.user.empty() && host.user != own_account().name) return false;
  // Slurm's name for a node need not be its host name.
  return host.name == environment.text("SLURMD_NODENAME") || is_this_machine(host.name);
}

std::vector<bool> find_local_hosts(const Layout& layout, const Environment& environment) {
  const auto policy = layout.size() > 1 ? std::launch::async : std::launch::deferred;
  std::vector<bool> answers;
  while (answers.size() < layout.size()) {
    std::vector<std::future<bool>> batch;
    const std::size_t end = std::min(layout.size(), answers.size() + kParallelLookUps);
    for (std::size_t host = answers.size(); host < end; ++host) {
      batch.push_back(std::async(policy, [&, host] { return is_here(layout[host], environment); }));
    }
    for (std::future<bool>& answer : batch) answers.push_back(answer.get());
  }
  return answers;
}

bool can_use_srun(const Options& options, const HostLayout& host) {
  return options.scheduler == Scheduler::kSlurmJob && host.user.empty() &&
         std::ranges::count(options.allocated_hosts, host.name, &Host::name) > 0;
}

// A step inherits the job's GPU request. That is wrong for an agent if it is a total for all nodes,
// or the number for one task, so the agent's step asks for the node's GPUs explicitly.
std::string step_gpus(const Options& options, const HostLayout& host,
                      const Environment& environment) {
  auto request = environment.text("SLURM_GPUS_PER_TASK");
  if (!request) request = environment.text("SLURM_GPUS");
  if (!request) return "";
  const auto allocated = std::ranges::find(options.allocated_hosts, host.name, &Host::name);
  const bool has_one_type = request->find(',') == std::string::npos;
  const std::string type = has_one_type ? request->substr(0, request->rfind(':') + 1) : "";
  return type + std::to_string(allocated->slots);
}

}  // namespace

std::string Route::destination() const { return user.empty() ? host : user + "@" + host; }

std::string Route::describe() const {
  switch (transport) {
    case Transport::kLocal:
      return "on this machine";
    case Transport::kSrun:
      return "by srun";
    case Transport::kShell:
      return fmt::format("by '{}'", remote.shell);
    case Transport::kSsh:
      break;
  }
  return fmt::format("by SSH to {}{}", destination(),
                     remote.ssh_port ? fmt::format(", port {}", *remote.ssh_port) : "");
}

std::vector<Route> plan_routes(const Options& options, const Layout& layout,
                               const Environment& environment) {
  const std::string shell = remote_shell(options, environment);
  const std::vector<bool> is_local = find_local_hosts(layout, environment);
  std::vector<Route> routes;
  for (const HostLayout& host : layout) {
    Route route{.host = host.name, .user = host.user, .remote = options.remote};
    if (is_local[routes.size()]) {
      route.transport = Transport::kLocal;
    } else if (!shell.empty()) {
      route.transport = Transport::kShell;
      route.remote.shell = shell;
      route.is_mute =
          options.scheduler == Scheduler::kPbs || shell.find("pbs_tmrsh") != std::string::npos;
    } else if (can_use_srun(options, host)) {
      route.transport = Transport::kSrun;
      route.step_gpus = step_gpus(options, host, environment);
    } else {
      route.transport = Transport::kSsh;
    }
    routes.push_back(std::move(route));
  }
  return routes;
}

bool are_all_local(const std::vector<Route>& routes) {
  return std::ranges::all_of(routes, &Route::is_local);
}

}  // namespace hvd::launcher
