#include "launcher/plan/host_ranges.h"

#include <fmt/core.h>

#include <cstdint>
#include <utility>

#include "common/environment.h"
#include "launcher/plan/input_text.h"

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

}  // namespace hvd::launcher
