#include "launcher/plan/hosts.h"

#include <arpa/inet.h>
#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "common/environment.h"
#include "common/variables.h"
#include "launcher/system/text.h"

namespace hvd::launcher {
namespace {

constexpr std::size_t kMaxNameLength = 253;  // The longest name in DNS.

Error too_many_names() {
  return input_error(fmt::format("it expands to more than the limit of {} names", kMaxHosts));
}

std::int64_t read_bound(std::string_view digits) {
  constexpr std::size_t kMaxDigits = 18;
  const auto number = parse_integer(digits);
  if (number && digits.size() <= kMaxDigits && !digits.starts_with('-')) return *number;
  throw input_error("write a range as in node[01-04,07]");
}

// Expands "01-04,07". Each number is padded to the width of its range's lower bound.
std::vector<std::string> numbers_of(std::string_view ranges) {
  std::vector<std::string> numbers;
  for (const std::string_view range : split_at(ranges, ',')) {
    const std::size_t dash = range.find('-');
    const std::string_view low = trim_blanks(range.substr(0, dash));
    const std::int64_t first = read_bound(low);
    const std::int64_t last =
        dash == std::string_view::npos ? first : read_bound(trim_blanks(range.substr(dash + 1)));
    if (last < first) throw input_error("a range must count upwards");
    if (last - first >= kMaxHosts - std::ssize(numbers)) throw too_many_names();
    for (std::int64_t number = first; number <= last; ++number) {
      numbers.push_back(fmt::format("{:0{}}", number, low.size()));
    }
  }
  return numbers;
}

void append_to_each(std::vector<std::string>& names, std::string_view text) {
  for (std::string& name : names) {
    if (name.size() + text.size() > kMaxNameLength) {
      throw input_error(fmt::format("a name has at most {} characters", kMaxNameLength));
    }
    name += text;
  }
}

void multiply(std::vector<std::string>& names, const std::vector<std::string>& numbers) {
  if (numbers.size() == 1) {
    append_to_each(names, numbers.front());
    return;
  }
  if (std::cmp_greater(names.size() * numbers.size(), kMaxHosts)) throw too_many_names();
  for (const std::string& start : std::exchange(names, {})) {
    for (const std::string& number : numbers) names.push_back(start + number);
  }
}

}  // namespace

std::vector<std::string_view> split_entries(std::string_view list) {
  std::vector<std::string_view> entries;
  bool is_in_brackets = false;
  for (std::size_t begin = 0, end = 0; end <= list.size(); ++end) {
    if (end == list.size() || (list[end] == ',' && !is_in_brackets)) {
      const std::string_view entry = trim_blanks(list.substr(begin, end - begin));
      if (!entry.empty()) entries.push_back(entry);
      begin = end + 1;
    } else if (list[end] == '[' || list[end] == ']') {
      is_in_brackets = list[end] == '[';
    }
  }
  return entries;
}

std::vector<std::string> expand_ranges(std::string_view pattern) {
  std::vector<std::string> names{""};
  for (;;) {
    const std::size_t open = pattern.find('[');
    append_to_each(names, pattern.substr(0, open));
    if (open == std::string_view::npos) return names;
    const std::size_t close = pattern.find(']', open);
    if (close == std::string_view::npos) throw input_error("a [ is never closed");
    multiply(names, numbers_of(pattern.substr(open + 1, close - open - 1)));
    pattern.remove_prefix(close + 1);
  }
}

namespace {

constexpr std::size_t kNone = std::string_view::npos;
// This includes repeated names, since a PBS node file has a line for each core.
constexpr std::size_t kMaxNames = std::size_t{1} << 20;

// A leading dash would read as an option to a remote shell.
bool is_name(std::string_view name) {
  constexpr std::size_t kMaxLength = 253;
  const auto is_allowed = [](char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
           (letter >= '0' && letter <= '9') || letter == '.' || letter == '_' || letter == '-';
  };
  return !name.empty() && name.size() <= kMaxLength && name.front() != '-' &&
         std::ranges::all_of(name, is_allowed);
}

bool is_ipv6(std::string_view text) {
  if (text.find('\0') != kNone) return false;  // inet_pton would stop at the zero byte.
  const std::size_t zone = text.find('%');
  if (zone != kNone && !is_name(text.substr(zone + 1))) return false;
  in6_addr address{};
  return ::inet_pton(AF_INET6, std::string(text.substr(0, zone)).c_str(), &address) == 1;
}

// The position of the colon before the number of slots, if there is one.
std::size_t find_slots(std::string_view text, bool has_slots_beside) {
  if (text.ends_with(']')) return kNone;
  const std::size_t colon = text.rfind(':');
  if (!is_ipv6(text)) return colon;
  if (has_slots_beside || !is_ipv6(text.substr(0, colon))) return kNone;
  throw input_error("its last number may be slots; put the address in brackets, as in [::1]:4");
}

std::vector<std::string> names_of(std::string_view pattern) {
  if (is_ipv6(pattern)) return {std::string(pattern)};
  if (pattern.starts_with('[') && pattern.ends_with(']')) {
    const std::string_view inside = pattern.substr(1, pattern.size() - 2);
    if (is_ipv6(inside)) return {std::string(inside)};
  }
  if (pattern.find(':') == kNone) {
    std::vector<std::string> names = expand_ranges(pattern);
    if (std::ranges::all_of(names, is_name)) return names;
  }
  throw input_error("write NAME:SLOTS, as in node1:4, node[01-04]:4 or [::1]:4");
}

// User names from a directory service may themselves contain an @.
std::string checked_user(std::string_view user) {
  if (std::ranges::all_of(split_at(user, '@'), is_name)) return std::string(user);
  throw input_error("a user name has letters, digits, '.', '_' and '-', and no '-' in front");
}

}  // namespace

void HostList::add(std::string_view entry, std::optional<int> slots) try {
  Host host;
  std::string_view rest = entry;
  if (const std::size_t at = rest.rfind('@'); at != kNone) {
    host.user = checked_user(rest.substr(0, at));
    rest.remove_prefix(at + 1);
  }
  const std::size_t colon = find_slots(rest, slots.has_value());
  const std::vector<std::string> names = names_of(trim_blanks(rest.substr(0, colon)));
  host.slots =
      colon == kNone ? slots.value_or(default_slots_) : parse_slots(rest.substr(colon + 1), 0);
  if (slots && *slots != host.slots) throw input_error("it has two different counts of slots");
  for (const std::string& name : names) {
    host.name = name;
    merge(host);
  }
} catch (const Error& error) {
  throw input_error(fmt::format("Invalid host input {}: {}", excerpt(entry), error.what()));
}

void HostList::merge(const Host& host) {
  if (++names_seen_ > kMaxNames) {
    throw input_error(fmt::format("the list is longer than the limit of {} names", kMaxNames));
  }
  const auto [position, is_new] = positions_.try_emplace(host.name, hosts_.size());
  if (is_new) hosts_.push_back({.name = host.name, .slots = 0});
  if (std::ssize(hosts_) > kMaxHosts) {
    throw input_error(fmt::format("the list has more than the limit of {} hosts", kMaxHosts));
  }
  Host& known = hosts_[position->second];
  if (known.user.empty()) known.user = host.user;
  if (!host.user.empty() && host.user != known.user) {
    throw input_error(fmt::format("{} was listed before with the user {}", host.name, known.user));
  }
  known.slots =
      repeats_ == Repeats::kAddUp ? known.slots + host.slots : std::max(known.slots, host.slots);
  if (known.slots > kMaxRanks) {
    throw input_error(fmt::format("its slots add up to over {}", kMaxRanks));
  }
}

std::vector<Host> HostList::hosts() const {
  std::vector<Host> usable;
  std::ranges::copy_if(hosts_, std::back_inserter(usable),
                       [](const Host& host) { return host.slots > 0; });
  return usable;
}

std::vector<Host> parse_host_list(std::string_view list) {
  HostList hosts;
  for (const std::string_view entry : split_entries(list)) hosts.add(entry);
  if (!hosts.hosts().empty()) return hosts.hosts();
  throw input_error(
      fmt::format("Invalid host input {}: the list names no host with a slot", excerpt(list)));
}

int parse_slots(std::string_view text, int min) {
  const auto slots = parse_integer(text);
  if (slots && *slots >= min && *slots <= kMaxRanks) return static_cast<int>(*slots);
  throw input_error(fmt::format("slots must be a whole number from {} to {}, not {}", min,
                                kMaxRanks, excerpt(text)));
}

std::int64_t total_slots(const std::vector<Host>& hosts) {
  std::int64_t total = 0;
  for (const Host& host : hosts) total += host.slots;
  return total;
}

}  // namespace hvd::launcher
