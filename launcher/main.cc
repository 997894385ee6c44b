// The entry point of horovodrun, which runs as the launcher, as an agent, as an agent's PMIx
// server, or to open sockets for Python.
#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "common/error.h"
#include "common/version.h"
#include "launcher/agent/agent_main.h"
#include "launcher/agent/pmix_server.h"
#include "launcher/cli/check_build.h"
#include "launcher/cli/check_hosts.h"
#include "launcher/cli/command_line.h"
#include "launcher/cli/dry_run.h"
#include "launcher/cli/help.h"
#include "launcher/cli/parent_sockets.h"
#include "launcher/cli/status.h"
#include "launcher/job/discovery.h"
#include "launcher/job/job.h"
#include "launcher/job/launch_plan.h"
#include "launcher/job/resume_folder.h"
#include "launcher/mpi/hand_over.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/own_library.h"
#include "launcher/system/signals.h"
#include "net/port_range.h"

namespace hvd::launcher {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

void complain(const char* text) {
  static_cast<void>(std::fprintf(stderr, "horovodrun: %s\n", text));
}

int show(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    throw system_error("write to stdout");
  }
  return 0;
}

std::string check_build(bool is_verbose) {
  Installation installation = inspect_installation(std::filesystem::canonical("/proc/self/exe"));
  if (is_verbose) {
    try_frameworks(installation);
    return build_details(installation) + build_report(installation);
  }
  // Tools parse the report, so this goes to stderr.
  for (const Framework& each : installation.frameworks) {
    if (each.has_wrong_version) complain(fmt::format("{} {}", each.label, each.finding).c_str());
  }
  return build_report(installation);
}

std::string require_library() {
  std::string path = find_own_library();
  if (!path.empty()) return path;
  throw Error(
      ErrorKind::kSystem,
      "libhvd.so.1 is not installed beside this horovodrun. Set HOROVOD_LIBRARY to its path");
}

int report_on_hosts(const LaunchPlan& plan) {
  ignore_signal(SIGPIPE);
  const std::vector<HostFinding> findings = check_hosts(plan);
  show(format_host_table(findings));
  const auto is_sound = [](const HostFinding& finding) { return finding.problems().empty(); };
  return std::ranges::all_of(findings, is_sound) ? 0 : kFailure;
}

int report_on_jobs(const StatusOptions& options) {
  if (options.watches) watch_status(options, show);
  const StatusAnswer answer = ask_for_status(options);
  show(answer.text);
  for (const std::string& trouble : answer.troubles) complain(trouble.c_str());
  return answer.troubles.empty() ? 0 : kFailure;
}

// Plans for the hosts that the discovery script lists now, if there is one.
LaunchPlan present_plan(Options options) {
  LaunchPlan plan = LaunchPlan::make(options);
  if (options.elastic.discovery_script.empty()) return plan;
  const Hostfile listed = DiscoveryScript(options.elastic, plan.start_limit).run();
  for (const std::string& warning : listed.warnings) complain(warning.c_str());
  options.hosts = listed.hosts;
  if (options.hosts.empty()) throw Error(ErrorKind::kSystem, "the discovery script lists no host");
  return LaunchPlan::make(options);
}

int dispatch(const std::vector<std::string>& arguments) {
  fill_standard_descriptors();
  // If SIGCHLD were inherited as ignored, exit statuses would be lost.
  restore_default_action(SIGCHLD);
  if (!arguments.empty()) {
    const std::vector<std::string> rest(arguments.begin() + 1, arguments.end());
    if (arguments[0] == kAgentArgument) return agent_main(rest);
    if (arguments[0] == kPmixArgument) return pmix_main(rest);
    if (arguments[0] == kListenArgument) return listen_for_parent(rest);
    if (arguments[0] == kConnectArgument) return connect_for_parent(rest);
  }

  Options options = parse_command_line(arguments, Environment::current());
  for (const std::string& warning : options.warnings) complain(warning.c_str());
  if (options.mode == Mode::kRun || options.mode == Mode::kCheckHosts ||
      options.mode == Mode::kDryRun) {
    if (const auto range = PortRange::read(user_environment(options, Environment::current())))
      range->adopt();
  }
  switch (options.mode) {
    case Mode::kHelp:
      return show(help_text());
    case Mode::kVersion:
      return show(std::string(version()) + '\n');
    case Mode::kCheckBuild:
      return show(check_build(options.verbose));
    case Mode::kPrintAddress:
      return show(
          fmt::format("{}\n", fmt::join(LaunchPlan::make(options).server_addresses(), ",")));
    case Mode::kPrintLibrary:
      return show(require_library() + '\n');
    case Mode::kDryRun:
      if (options.controller != Controller::kGloo) return show(describe_hand_over(options) + '\n');
      return show(describe_plan(present_plan(options)));
    case Mode::kCheckHosts:
      return report_on_hosts(present_plan(options));
    case Mode::kStatus:
      return report_on_jobs(options.status);
    case Mode::kRun:
      if (!options.resume_directory.empty()) claim_resume_folder(options);
      if (options.controller != Controller::kGloo) hand_over(options);
      break;
  }
  return run_job(options);
}

}  // namespace
}  // namespace hvd::launcher

int main(int argc, char** argv) {
  namespace launcher = hvd::launcher;
  try {
    return launcher::dispatch({argv + (argc > 0 ? 1 : 0), argv + argc});
  } catch (const hvd::Error& error) {
    launcher::complain(error.what());
    if (error.kind() != hvd::ErrorKind::kInvalidArgument) return launcher::kFailure;
    launcher::complain("see horovodrun --help");
    return launcher::kBadUsage;
  } catch (const std::exception& error) {
    launcher::complain(error.what());
    return launcher::kFailure;
  }
}
