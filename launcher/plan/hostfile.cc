#include "launcher/plan/hostfile.h"

#include <fmt/core.h>

#include <optional>
#include <set>
#include <sstream>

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

Hostfile parse_lines(std::string_view bytes, std::string_view path, HostList hosts) {
  constexpr std::size_t kMaxWarnings = 10;
  Hostfile file;
  std::set<std::string> reported;
  for_each_line(bytes, path, [&](std::string_view line, int number) {
    for (const std::string& key : read_line(line, hosts)) {
      if (reported.size() == kMaxWarnings || !reported.insert(key).second) continue;
      file.warnings.push_back(
          fmt::format("{}:{}: ignoring the field {}; the known ones are slots, max_slots and user",
                      path, number, excerpt(key)));
    }
  });
  file.hosts = hosts.hosts();
  return file;
}

}  // namespace

void for_each_line(std::string_view bytes, std::string_view path, const LineReader& read) {
  constexpr std::size_t kMaxLineBytes = std::size_t{4} << 20;
  std::istringstream text(plain_text(bytes, path));
  int number = 1;
  try {
    for (std::string line; std::getline(text, line); ++number) {
      if (line.size() > kMaxLineBytes) throw input_error("it is longer than the limit of 4 MiB");
      if (!trim_blanks(line).empty()) read(trim_blanks(line), number);
    }
  } catch (const Error& error) {
    throw input_error(fmt::format("{}:{}: {}", path, number, error.what()));
  }
}

Hostfile read_hostfile(const std::string& path, const FileReader& read) {
  Hostfile file = parse_lines(read(path, kMaxHostfileBytes), path, HostList());
  if (file.hosts.empty()) throw input_error(fmt::format("{} names no host with a slot", path));
  return file;
}

Hostfile parse_discovered_hosts(std::string_view output, int default_slots) {
  return parse_lines(output, "its output",
                     HostList(HostList::Repeats::kKeepLargest, default_slots));
}

}  // namespace hvd::launcher
