#include "launcher/job/launch_plan.h"

#include <algorithm>
#include <filesystem>
#include <limits>
#include <utility>

#include "common/error.h"
#include "common/variables.h"
#include "net/interfaces.h"
#include "net/secret.h"
#include "rendezvous/health/stall_limits.h"

namespace hvd::launcher {
namespace {

constexpr int kDefaultStartSeconds = 30;
constexpr std::size_t kWorldNameLength = 48;

std::chrono::seconds seconds_in(const Environment& environment, std::string_view variable,
                                int otherwise) {
  return std::chrono::seconds(
      environment.integer(variable, 1, std::numeric_limits<int>::max()).value_or(otherwise));
}

std::string working_directory() {
  std::error_code error;
  std::string directory = std::filesystem::current_path(error);
  if (error) throw system_error("find the working directory", error.value());
  return directory;
}

Layout layout_for(const Options& options) {
  const ElasticOptions& elastic = options.elastic;
  if (options.hosts.empty() && elastic.is_on()) return {};
  if (options.mode != Mode::kCheckHosts) {
    Layout layout = place_ranks(options.hosts, options.process_count);
    if (!elastic.is_on()) return layout;
    const auto most =
        std::min<std::int64_t>(total_slots(options.hosts), elastic.max_count.value_or(kMaxRanks));
    // Include the hosts beyond --max-np, since they may later replace a failed host.
    const auto count = options.mode == Mode::kDryRun ? most : total_slots(options.hosts);
    return place_ranks(options.hosts, static_cast<int>(std::min<std::int64_t>(count, kMaxRanks)));
  }
  std::vector<Host> hosts = options.hosts;
  for (Host& host : hosts) host.slots = 1;
  return place_ranks(hosts, std::max(1, static_cast<int>(hosts.size())));
}

// An elastic job has no MPI world, since that cannot change size. A single rank needs none either,
// except in a Slurm step.
MpiWorld mpi_world_for(const Options& options, const Layout& layout,
                       const Environment& environment) {
  const bool is_wanted = environment.toggle(kMpiWorldVariable).value_or(true);
  const bool is_under_slurm =
      options.scheduler == Scheduler::kSlurmJob || options.scheduler == Scheduler::kSlurmTask;
  const bool is_needed = options.process_count > 1 || is_under_slurm;
  if (!is_wanted || !is_needed || options.elastic.is_on()) return {};
  MpiWorld world{random_text(kWorldNameLength)};
  for (const HostLayout& host : layout) {
    world.hosts.push_back({host.name, static_cast<int>(host.ranks.size())});
  }
  return world;
}

}  // namespace

LaunchPlan LaunchPlan::make(const Options& options) {
  const Environment inherited = Environment::current();
  const Environment environment = user_environment(options, inherited);
  const LogLevel log_level = parse_log_level(environment.text(variables::kLogLevel).value_or(""))
                                 .value_or(LogLevel::kWarning);
  LaunchPlan plan{
      .options = options,
      .inherited = inherited,
      .directory = working_directory(),
      .layout = layout_for(options),
      .binding = choose_binding(options, environment),
      .start_limit = seconds_in(environment, variables::kStartTimeout, kDefaultStartSeconds),
      .silence_limit = seconds_in(environment, variables::kSilenceLimit, kDefaultSilenceSeconds),
      .log_level = log_level,
      .log = Log(log_level, !environment.toggle(variables::kLogHideTime).value_or(false))};
  plan.routes = plan_routes(options, plan.layout, inherited);
  plan.mpi_world = mpi_world_for(options, plan.layout, environment);
  if (!plan.mpi_world.hosts.empty()) {
    const StallLimits limits = StallLimits::read(environment);
    plan.stall_warning = limits.warning;
    plan.stall_shutdown = limits.shutdown;
  }
  return plan;
}

Endpoint LaunchPlan::server_endpoint() const {
  return is_on_one_machine() ? Endpoint::loopback() : Endpoint::any();
}

std::vector<std::string> LaunchPlan::server_addresses() const {
  if (is_on_one_machine()) return {Endpoint::loopback().host()};
  const Environment environment = user_environment(options, inherited);
  return list_addresses(split_list(environment.text(variables::kInterfaces).value_or("")));
}

Program LaunchPlan::program_for(const Route& route, const std::string& address, std::uint16_t port,
                                const std::string& secret) const {
  const ServerContact server{address, port, is_on_one_machine() ? "lo" : "", secret};
  Program program = plan_program(options, inherited, directory, server);
  return route.is_local() ? program : for_another_host(std::move(program));
}

order::Start LaunchPlan::start_order(const HostLayout& host, Program program) const {
  const bool is_local = !program.is_remote;
  order::Start start{.program = std::move(program),
                     .host = host,
                     .binding = binding,
                     .share_count = static_cast<int>(host.ranks.size()),
                     .is_scheduled = options.scheduler != Scheduler::kNone,
                     .mpi_world = mpi_world};
  // If several host names mean this machine, their ranks share its cores.
  for (std::size_t other = 0; is_local && other < layout.size(); ++other) {
    if (!routes[other].is_local()) continue;
    if (layout[other].name == host.name) {
      start.first_share = start.share_count - static_cast<int>(host.ranks.size());
    } else {
      start.share_count += static_cast<int>(layout[other].ranks.size());
    }
  }
  return start;
}

}  // namespace hvd::launcher
