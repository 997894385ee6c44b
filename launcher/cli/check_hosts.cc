#include "launcher/cli/check_hosts.h"

#include <fmt/core.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <deque>
#include <set>
#include <utility>

#include "common/error.h"
#include "common/version.h"
#include "launcher/remote/agent_link.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/signals.h"
#include "launcher/system/text.h"
#include "rendezvous/server.h"

namespace hvd::launcher {
namespace {

constexpr const char* kFailed = "FAILED";
constexpr const char* kNotTried = "-";

struct Row {
  std::string host;
  std::string login = kNotTried;
  std::string agent = kNotTried;
  std::string directory = kNotTried;
  std::string command = kNotTried;
  std::string address = kNotTried;
  std::string peer = kNotTried;
  std::string latency = kNotTried;
  std::string bandwidth = kNotTried;

  std::vector<std::string> cells() const {
    return {host, login, agent, directory, command, address, peer, latency, bandwidth};
  }
};

std::string name_of(Transport transport) {
  constexpr std::array kNames{"local", "ssh", "srun", "rsh"};
  return kNames.at(static_cast<std::size_t>(transport));
}

void add_network(Row& row, const HostFinding& finding, const report::Measured& measured) {
  if (measured.address.empty()) {
    row.address = kFailed;
    return;
  }
  row.address = measured.address;
  if (!measured.interface.empty()) row.address += fmt::format(" ({})", measured.interface);
  if (!measured.error.empty()) {
    row.peer = finding.next_host;
    row.latency = row.bandwidth = kFailed;
  } else if (measured.bits_per_second > 0) {
    row.peer = finding.next_host;
    row.latency =
        fmt::format("{:.0f} us", static_cast<double>(measured.round_trip_nanoseconds) / 1e3);
    row.bandwidth =
        fmt::format("{:.2f} Gbit/s", static_cast<double>(measured.bits_per_second) / 1e9);
  }
}

Row row_of(const HostFinding& finding) {
  const auto failed_at = [&](Stage stage) {
    return finding.start_failure && finding.start_failure->stage == stage;
  };
  Row row{.host = finding.route.host};
  row.login = failed_at(Stage::kLogin) ? kFailed : name_of(finding.route.transport);
  if (failed_at(Stage::kLogin)) return row;
  // The agent has our version, since any other version is a failure.
  row.agent = failed_at(Stage::kAgent) ? kFailed : version();
  if (failed_at(Stage::kNetwork)) row.address = kFailed;
  if (const auto& inspected = finding.inspected) {
    row.directory = inspected->directory_error.empty() ? "ok" : kFailed;
    if (!inspected->command_path.empty()) row.command = inspected->command_path;
    if (!inspected->command_error.empty()) row.command = kFailed;
  }
  if (finding.measured) add_network(row, finding, *finding.measured);
  return row;
}

// Hosts with the same problem share a line.
std::string list_problems(const std::vector<HostFinding>& findings) {
  struct Shared {
    std::string problem;
    std::vector<std::string> hosts;
  };
  std::vector<Shared> all;
  for (const HostFinding& finding : findings) {
    for (const std::string& problem : finding.problems()) {
      auto shared = std::ranges::find(all, problem, &Shared::problem);
      if (shared == all.end()) shared = all.insert(all.end(), {problem});
      shared->hosts.push_back(finding.route.host);
    }
  }
  std::string text = all.empty() ? "" : "\n";
  for (const Shared& shared : all) {
    text += fmt::format("{}: {}\n", fmt::join(shared.hosts, ", "), shared.problem);
  }
  return text;
}

}  // namespace

std::vector<std::string> HostFinding::problems() const {
  std::vector<std::string> found;
  if (start_failure) found.push_back(start_failure->describe());
  if (inspected && !inspected->directory_error.empty()) found.push_back(inspected->directory_error);
  if (inspected && !inspected->command_error.empty()) {
    found.push_back(inspected->command_error +
                    ". Install it there, in a directory of the PATH that horovodrun has here");
  }
  if (measured && !measured->error.empty()) {
    found.push_back(
        measured->address.empty()
            ? measured->error
            : fmt::format("cannot measure its link: {}. Check the MTU and firewalls, or "
                          "choose another link with --network-interfaces",
                          measured->error));
  }
  return found;
}

std::string format_host_table(const std::vector<HostFinding>& findings) {
  std::vector<std::vector<std::string>> rows{
      {"HOST", "LOGIN", "AGENT", "DIRECTORY", "COMMAND", "ADDRESS", "TO", "LATENCY", "BANDWIDTH"}};
  for (const HostFinding& finding : findings) rows.push_back(row_of(finding).cells());
  return format_table(rows) + list_problems(findings);
}

namespace {

// Choosing addresses may take the start limit once for each of log(N) peers, and measuring takes it
// once more. Only an agent that hangs needs this many times the limit.
constexpr int kLimitsPerInspection = 16;

class HostCheck {
 public:
  explicit HostCheck(const LaunchPlan& plan)
      : plan_(&plan),
        signals_(loop_, {SIGCHLD, SIGINT, SIGTERM},
                 [this](int signal) {
                   // Throw, so that destructors clean up.
                   if (signal != SIGCHLD)
                     throw Error(ErrorKind::kInterrupted, "the check was interrupted");
                   for (AgentLink& agent : agents_) agent.check_process();
                 }),
        first_server_(loop_.context(), plan.server_endpoint(), secret_, 1, plan.log) {}

  std::vector<HostFinding> run() {
    const LinkSettings settings{plan_->server_addresses(), first_server_.port(), secret_.text(),
                                plan_->start_limit, raise_descriptor_limit()};
    for (int host = 0; std::cmp_less(host, plan_->routes.size()); ++host) {
      findings_.push_back({.route = plan_->routes[host]});
      awaited_.insert(host);
      agents_.emplace_back(loop_, plan_->routes[host], settings, handlers_for(host));
    }
    loop_.run();
    return findings_;
  }

 private:
  AgentLink::Handlers handlers_for(int host) {
    return {.on_note =
                [this, host](const std::string& text) {
                  if (!plan_->options.verbose) return;
                  fmt::print("horovodrun: {}: {}\n", plan_->layout[host].name, text);
                },
            .on_fallback =
                [this, host](const std::string& text) {
                  fmt::print(stderr, "horovodrun: {}: {}\n", plan_->layout[host].name, text);
                  findings_[host].route.transport = Transport::kSsh;
                },
            .on_ready =
                [this, host](const report::Ready& ready) {
                  server_addresses_[host] = ready.address;
                  settle(host);
                },
            .on_start_failure =
                [this, host](const StartFailure& failure) {
                  findings_[host].start_failure = failure;
                  settle(host);
                },
            .on_report = [this, host](const Report& report) { on_report(host, report); },
            .on_end = [this, host](const std::string& error) { on_end(host, error); }};
  }

  void on_report(int host, const Report& report) {
    if (const auto* inspected = std::get_if<report::Inspected>(&report)) {
      findings_[host].inspected = *inspected;
    } else if (const auto* measured = std::get_if<report::Measured>(&report)) {
      findings_[host].measured = *measured;
    }
  }

  void on_end(int host, const std::string& error) {
    if (!findings_[host].measured) {
      findings_[host].start_failure = {Stage::kAgent, "its agent was lost: " + error,
                                       "Look at the host's system log"};
      const auto position = std::ranges::find(ring_, host) - ring_.begin();
      if (server_) {
        server_->rank_exited(static_cast<int>(position), plan_->layout[host].name, "was lost");
      }
      server_addresses_.erase(host);
    }
    settle(host);
  }

  void settle(int host) {
    if (awaited_.erase(host) == 0 || !awaited_.empty()) return;
    if (server_ || server_addresses_.empty()) {
      loop_.stop();
    } else {
      inspect();
    }
  }

  // The hosts that are ready form a job. Its size is known only now, so it needs a second server.
  void inspect() {
    for (const auto& [host, address] : server_addresses_) ring_.push_back(host);
    const int count = static_cast<int>(ring_.size());
    server_.emplace(loop_.context(), plan_->server_endpoint(), secret_, count, plan_->log);
    for (int position = 0; position < count; ++position) {
      const int host = ring_[position];
      const std::string& address = server_addresses_[host];
      findings_[host].next_host = plan_->layout[ring_[(position + 1) % count]].name;
      awaited_.insert(host);
      agents_[host].send(order::Inspect{
          .program =
              plan_->program_for(plan_->routes[host], address, server_->port(), secret_.text()),
          .host_name = plan_->layout[host].name,
          .position = position,
          .host_count = count,
          .address = address,
          .port = server_->port(),
          .secret = secret_.text(),
          .limit_seconds = static_cast<int>(plan_->start_limit.count())});
    }
    const auto limit = std::min<std::chrono::seconds>(plan_->start_limit * kLimitsPerInspection,
                                                      std::chrono::hours(1));
    timer_.set(Clock::now() + limit, [this] {
      for (const int host : std::set(awaited_)) on_end(host, "it stopped answering");
    });
  }

  const LaunchPlan* plan_;
  Secret secret_ = Secret::generate();
  EventLoop loop_;
  SignalWatch signals_;
  Server first_server_;  // Agents connect to this only to test their way to this machine.
  std::optional<Server> server_;
  std::deque<AgentLink> agents_;
  Timer timer_{loop_};

  std::vector<HostFinding> findings_;
  std::set<int> awaited_;
  std::map<int, std::string> server_addresses_;  // Of the hosts that are ready.
  std::vector<int> ring_;
};

}  // namespace

std::vector<HostFinding> check_hosts(const LaunchPlan& plan) { return HostCheck(plan).run(); }

}  // namespace hvd::launcher
