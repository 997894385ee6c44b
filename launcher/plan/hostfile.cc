#include "launcher/plan/hostfile.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>

#include "common/environment.h"

namespace hvd::launcher {
namespace {

// The fields after the host name on a line.
struct Fields {
  std::optional<int> slots;
  std::optional<int> max_slots;
  std::string user;
  std::vector<std::string> unknown_keys;
};

// Removes the blanks in "slots = 2", "a: 2" and "a, b", so that each is one word.
std::string close_gaps(std::string_view line) {
  constexpr std::string_view kJoiners = "=:,";
  std::string closed;
  for (const std::string_view word : split_words(line)) {
    const bool is_joined = closed.empty() || kJoiners.find(closed.back()) != std::string::npos ||
                           kJoiners.find(word.front()) != std::string::npos;
    closed.append(is_joined ? "" : " ").append(word);
  }
  return closed;
}

void set_once(std::optional<int>& count, std::string_view text) {
  if (count) throw input_error("the slots are given twice");
  count = parse_slots(text, 0);  // Open MPI uses slots=0 to exclude a host.
}

void read_field(std::string_view word, Fields& fields) {
  const std::size_t equals = word.find('=');
  if (equals == std::string_view::npos) {
    if (!parse_integer(word)) {
      throw input_error(fmt::format("unexpected {}; write one host to a line, as in node1 slots=4",
                                    excerpt(word)));
    }
    set_once(fields.slots, word);
    return;
  }
  const std::string key = to_lower(word.substr(0, equals));
  const std::string_view value = word.substr(equals + 1);
  if (key == "slots" || key == "slot" || key == "cpu" || key == "count") {
    set_once(fields.slots, value);
  } else if (key == "max_slots" || key == "max-slots") {
    set_once(fields.max_slots, value);
  } else if (key == "user" || key == "username") {
    fields.user = std::string(value) + '@';
  } else {
    fields.unknown_keys.push_back(key);
  }
}

// Returns the line's unknown keys.
std::vector<std::string> read_line(std::string_view line, HostList& hosts) {
  const std::string text = close_gaps(line.substr(0, line.find('#')));
  const std::vector<std::string_view> words = split_words(text);
  if (words.empty()) return {};
  Fields fields;
  for (std::size_t index = 1; index < words.size(); ++index) read_field(words[index], fields);
  if (fields.slots && fields.max_slots && *fields.slots > *fields.max_slots) {
    throw input_error(
        fmt::format("slots={} is more than max_slots={}", *fields.slots, *fields.max_slots));
  }
  for (const std::string_view entry : split_entries(words[0])) {
    // A spreadsheet's "node1,4" would otherwise be the address 0.0.0.4.
    if (parse_integer(entry)) {
      throw input_error(fmt::format("{} is no host; write node1 slots=4", excerpt(entry)));
    }
    const bool has_own_count = entry.find(':') != std::string::npos && !entry.ends_with(']');
    hosts.add(fields.user + std::string(entry),
              fields.slots || has_own_count ? fields.slots : fields.max_slots);
  }
  return fields.unknown_keys;
}

}  // namespace

Hostfile read_hostfile(const std::string& path, const FileReader& read) {
  constexpr std::size_t kMaxWarnings = 10;
  const std::string text = plain_text(read(path, kMaxHostfileBytes), path);
  Hostfile file;
  HostList hosts;
  std::set<std::string> reported;
  for (int number = 1; const std::string_view line : split_at(text, '\n')) {
    try {
      for (const std::string& key : read_line(line, hosts)) {
        if (reported.size() == kMaxWarnings || !reported.insert(key).second) continue;
        file.warnings.push_back(fmt::format(
            "{}:{}: ignoring the field {}; the known ones are slots, max_slots and user", path,
            number, excerpt(key)));
      }
    } catch (const Error& error) {
      throw input_error(fmt::format("{}:{}: {}", path, number, error.what()));
    }
    ++number;
  }
  file.hosts = hosts.hosts();
  if (file.hosts.empty()) throw input_error(fmt::format("{} names no host with a slot", path));
  return file;
}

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
