#include "launcher/check/host_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "common/version.h"
#include "launcher/output/table.h"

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

}  // namespace hvd::launcher
