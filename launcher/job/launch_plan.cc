#include "launcher/job/launch_plan.h"

#include <filesystem>
#include <limits>
#include <utility>

#include "common/error.h"
#include "common/variables.h"
#include "rendezvous/network/interfaces.h"

namespace hvd::launcher {
namespace {

constexpr int kDefaultStartSeconds = 30;

Log log_for(const Environment& environment) {
  const auto level = parse_log_level(environment.text(variables::kLogLevel).value_or(""));
  return Log(level.value_or(LogLevel::kWarning),
             !environment.toggle(variables::kLogHideTime).value_or(false));
}

std::string working_directory() {
  std::error_code error;
  std::string directory = std::filesystem::current_path(error);
  if (error) throw system_error("find the working directory", error.value());
  return directory;
}

Layout layout_for(const Options& options) {
  if (options.mode != Mode::kCheckHosts) return place_ranks(options.hosts, options.process_count);
  std::vector<Host> hosts = options.hosts;
  for (Host& host : hosts) host.slots = 1;
  return place_ranks(hosts, std::max(1, static_cast<int>(hosts.size())));
}

}  // namespace

LaunchPlan LaunchPlan::make(const Options& options) {
  const Environment inherited = Environment::current();
  const Environment environment = user_environment(options, inherited);
  const auto start_seconds =
      environment.integer(variables::kStartTimeout, 1, std::numeric_limits<int>::max());
  LaunchPlan plan{.options = options,
                  .inherited = inherited,
                  .directory = working_directory(),
                  .layout = layout_for(options),
                  .binding = choose_binding(options, environment),
                  .start_limit = std::chrono::seconds(start_seconds.value_or(kDefaultStartSeconds)),
                  .log = log_for(environment)};
  plan.routes = plan_routes(options, plan.layout, inherited);
  return plan;
}

Endpoint LaunchPlan::server_endpoint() const {
  return are_all_local(routes) ? Endpoint::loopback() : Endpoint::any();
}

std::vector<std::string> LaunchPlan::server_addresses() const {
  if (are_all_local(routes)) return {Endpoint::loopback().host()};
  const Environment environment = user_environment(options, inherited);
  return list_addresses(split_list(environment.text(variables::kInterfaces).value_or("")));
}

Program LaunchPlan::program_for(int host, const std::string& address, std::uint16_t port,
                                const std::string& secret) const {
  const Meeting meeting{address, port, are_all_local(routes) ? "lo" : "", secret};
  Program program = plan_program(options, inherited, directory, meeting);
  return routes[host].is_local() ? program : for_another_host(std::move(program));
}

order::Start LaunchPlan::start_order(int host, Program program) const {
  order::Start start{.program = std::move(program),
                     .host = layout[host],
                     .binding = binding,
                     .is_scheduled = options.scheduler != Scheduler::kNone};
  // Several names for this machine must not each take all of its cores.
  for (int other = 0; std::cmp_less(other, layout.size()); ++other) {
    if (other != host && !(routes[host].is_local() && routes[other].is_local())) continue;
    if (other == host) start.first_share = start.share_count;
    start.share_count += static_cast<int>(layout[other].ranks.size());
  }
  return start;
}

}  // namespace hvd::launcher
