#include "common/environment.h"

#include <fmt/core.h>
#include <unistd.h>

#include <charconv>

#include "common/error.h"

namespace hvd {
namespace {

// A job script saved on Windows leaves a carriage return in every value that it exports.
std::string_view trim(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kBlanks);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kBlanks) - first + 1);
}

}  // namespace

Environment Environment::current() {
  Variables variables;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view assignment = *entry;
    const std::size_t equals = assignment.find('=');
    if (equals == std::string_view::npos) continue;
    variables.emplace(assignment.substr(0, equals), assignment.substr(equals + 1));
  }
  return Environment(std::move(variables));
}

void Environment::set(std::string_view name, std::string value) {
  variables_.insert_or_assign(std::string(name), std::move(value));
}

void Environment::unset(std::string_view name) { variables_.erase(std::string(name)); }

std::optional<std::string> Environment::text(std::string_view name) const {
  const auto found = variables_.find(name);
  if (found == variables_.end() || trim(found->second).empty()) return std::nullopt;
  return std::string(trim(found->second));
}

std::optional<std::int64_t> Environment::integer(std::string_view name, std::int64_t min,
                                                 std::int64_t max) const {
  const auto value = text(name);
  if (!value) return std::nullopt;
  const auto number = parse_integer(*value);
  if (number && *number >= min && *number <= max) return number;
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("{}='{}' must be a whole number from {} to {}", name, *value, min, max));
}

std::optional<bool> Environment::toggle(std::string_view name) const {
  const auto value = text(name);
  if (!value) return std::nullopt;
  const std::string word = to_lower(*value);
  if (word == "1" || word == "true" || word == "on" || word == "yes") return true;
  if (word == "0" || word == "false" || word == "off" || word == "no") return false;
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("{}='{}' must be 1/0, true/false, on/off or yes/no", name, *value));
}

std::string to_lower(std::string_view text) {
  std::string lowered(text);
  for (char& letter : lowered) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lowered;
}

std::vector<std::string> split_list(std::string_view list) {
  std::vector<std::string> items;
  for (std::size_t begin = 0; begin < list.size();) {
    const std::size_t end = std::min(list.find(',', begin), list.size());
    const std::string_view item = trim(list.substr(begin, end - begin));
    if (!item.empty()) items.emplace_back(item);
    begin = end + 1;
  }
  return items;
}

std::optional<std::int64_t> parse_integer(std::string_view text) {
  const std::string_view digits = trim(text);
  if (digits.empty()) return std::nullopt;
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
  if (error != std::errc{} || end != digits.end()) return std::nullopt;
  return number;
}

}  // namespace hvd
