#include "launcher/elastic/discovered_hosts.h"

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <unordered_map>
#include <utility>

#include "launcher/plan/host_ranges.h"
#include "launcher/plan/input_text.h"

namespace hvd::launcher {
namespace {

std::vector<Host> parse_line(std::string_view line, int default_slots) {
  // A cluster's tools list a node that is full or draining with no slots.
  const bool has_none = line.ends_with(":0") && !line.ends_with("::0");
  HostList hosts;
  hosts.add(has_none ? line.substr(0, line.size() - 2) : line);
  std::vector<Host> named = has_none ? std::vector<Host>() : hosts.hosts();
  for (Host& host : named) {
    const bool has_count = line.find(':') != std::string_view::npos && !line.ends_with(']') &&
                           !(host.name.find(':') != std::string::npos && line.ends_with(host.name));
    if (!has_count) host.slots = default_slots;
  }
  return named;
}

}  // namespace

std::vector<Host> parse_discovered_hosts(std::string_view output, int default_slots) {
  const std::string text = plain_text(output, "its output");
  std::vector<Host> hosts;
  std::unordered_map<std::string, std::size_t> places;
  std::size_t names = 0;
  for (const std::string_view whole_line : split_at(text, '\n')) {
    const std::string_view line = trim_blanks(whole_line.substr(0, whole_line.find('#')));
    if (line.empty()) continue;
    for (const Host& host : parse_line(line, default_slots)) {
      if (std::cmp_greater(++names, kMaxHosts)) {
        throw input_error(fmt::format("it lists more than the limit of {} hosts", kMaxHosts));
      }
      const auto [place, is_new] = places.try_emplace(host.name, hosts.size());
      if (is_new) hosts.push_back(host);
      hosts[place->second].slots = std::max(hosts[place->second].slots, host.slots);
    }
  }
  return hosts;
}

}  // namespace hvd::launcher
