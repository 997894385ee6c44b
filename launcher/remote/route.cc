#include "launcher/remote/route.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <future>
#include <set>
#include <utility>

#include "launcher/system/account.h"
#include "launcher/system/process.h"
#include "launcher/system/text.h"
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

// Unlike SSH, these start the agent inside the job's accounting and limits, and with its GPUs.
// Returns nothing if the scheduler has no such program on the PATH.
std::string scheduler_shell(Scheduler scheduler, const Environment& environment) {
  constexpr auto kShells = std::to_array<std::pair<Scheduler, std::string_view>>(
      {{Scheduler::kPbs, "pbs_tmrsh"},
       {Scheduler::kPbs, "pbsdsh -h {host} --"},  // Torque has no pbs_tmrsh.
       {Scheduler::kLsf, "blaunch"},
       {Scheduler::kGridEngine, "qrsh -inherit -nostdin"}});
  for (const auto& [owner, shell] : kShells) {
    if (owner != scheduler) continue;
    try {
      find_program(std::string(split_words(shell).front()), environment);
      return std::string(shell);
    } catch (const StartError&) {
      continue;
    }
  }
  return "";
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
      return fmt::format("by '{}'{}", remote.shell, falls_back_to_ssh ? ", or else by SSH" : "");
    case Transport::kSsh:
      break;
  }
  return fmt::format("by SSH to {}{}", destination(),
                     remote.ssh_port ? fmt::format(", port {}", *remote.ssh_port) : "");
}

std::vector<Route> plan_routes(const Options& options, const Layout& layout,
                               const Environment& environment) {
  const std::string named_shell = remote_shell(options, environment);
  const std::string own_shell = scheduler_shell(options.scheduler, environment);
  const std::vector<bool> is_local = find_local_hosts(layout, environment);
  std::set<std::string_view> allocated;
  for (const Host& host : options.allocated_hosts) allocated.insert(host.name);
  std::vector<Route> routes;
  for (const HostLayout& host : layout) {
    Route route{.host = host.name, .user = host.user, .remote = options.remote};
    const bool is_allocated = host.user.empty() && allocated.contains(host.name);
    const bool can_use_srun = is_allocated && options.scheduler == Scheduler::kSlurmJob;
    // The shell of salloc may be on one of the job's nodes, but it has none of the job's resources.
    const bool needs_srun =
        can_use_srun && named_shell.empty() && !environment.text("SLURMD_NODENAME");
    const bool has_shell =
        named_shell.empty() ? is_allocated && !own_shell.empty() : named_shell != "ssh";
    if (is_local[routes.size()] && !needs_srun) {
      route.transport = Transport::kLocal;
    } else if (has_shell) {
      route.transport = Transport::kShell;
      route.remote.shell = named_shell.empty() ? own_shell : named_shell;
      route.falls_back_to_ssh = named_shell.empty();
      route.is_mute = options.scheduler == Scheduler::kPbs ||
                      named_shell.find("pbs_tmrsh") != std::string::npos;
    } else if (can_use_srun && named_shell.empty()) {
      route.transport = Transport::kSrun;
      route.srun_options = options.srun_options.at(host.name);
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
