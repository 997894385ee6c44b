#include "launcher/cli/setting.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "launcher/system/text.h"
#include "net/port_range.h"

namespace hvd::launcher {
namespace {

Error bad_value(const Setting& setting, std::string_view demand) {
  const std::string quoted = excerpt(setting.text);
  return input_error(
      fmt::format("{}={} must be {}", setting.origin, quoted.substr(1, quoted.size() - 2), demand));
}

// Each overload checks the value, and returns it as it is stored and exported.
std::string checked(const Setting& setting, NoValue /*spec*/) {
  return std::string(setting.option->exports.constant);
}

std::string checked(const Setting& setting, TextValue spec) {
  if (setting.text.empty() && !spec.may_be_empty) {
    throw input_error(fmt::format("{} needs a value, but it is empty", setting.origin));
  }
  if (setting.text.find('\0') != std::string::npos) throw bad_value(setting, "without zero bytes");
  return setting.text;
}

// CLI11's own conversion would read 010 as eight.
std::string checked(const Setting& setting, IntegerValue range) {
  const auto number = parse_integer(setting.text);
  if (number && *number >= range.min && *number <= range.max) {
    return std::to_string(*number * setting.option->exports.unit);
  }
  throw bad_value(setting, fmt::format(">= {} and <= {}{}", range.min, range.max,
                                       number ? "" : ", and a whole number"));
}

std::string checked(const Setting& setting, RangeValue range) {
  const std::vector<std::string_view> words = split_words(setting.text);
  const auto low = words.size() == 2 ? parse_integer(words[0]) : std::nullopt;
  const auto high = words.size() == 2 ? parse_integer(words[1]) : std::nullopt;
  if (low && high && range.min <= *low && *low <= *high && *high <= range.max) {
    return fmt::format("{} {}", *low, *high);
  }
  throw bad_value(
      setting, fmt::format("two whole numbers, with {} <= MIN <= MAX <= {}", range.min, range.max));
}

std::string checked(const Setting& setting, RealValue range) {
  const std::string_view text = trim_blanks(setting.text);
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  const bool is_number = error == std::errc{} && end == text.end();
  if (is_number && number >= range.min && number <= range.max) return fmt::format("{}", number);
  throw bad_value(setting, fmt::format(">= {} and <= {}{}", range.min, range.max,
                                       is_number ? "" : ", and a number such as 0.5"));
}

std::string checked(const Setting& setting, CoreListValue /*spec*/) {
  std::vector<std::int64_t> cores;
  for (const std::string_view item : split_at(setting.text, ',')) {
    cores.push_back(parse_integer(item).value_or(-1));
    if (cores.back() < 0) throw bad_value(setting, ">= 0, or a list of such cores, as in 0,4");
  }
  return fmt::format("{}", fmt::join(cores, ","));
}

std::string checked(const Setting& setting, PortRangeValue /*spec*/) {
  if (const auto range = PortRange::parse(setting.text)) return range->text();
  throw bad_value(setting, PortRange::kFormat);
}

std::string checked(const Setting& setting, const ChoiceValue& choice) {
  const auto word = std::ranges::find(choice.words, to_lower(trim_blanks(setting.text)), to_lower);
  if (word != choice.words.end()) return *word;
  throw bad_value(setting, fmt::format("one of {}", fmt::join(choice.words, ", ")));
}

}  // namespace

void apply_setting(const Setting& setting, Options& options) {
  const OptionSpec& option = *setting.option;
  const std::string value =
      std::visit([&](const auto& spec) { return checked(setting, spec); }, option.value);
  if (option.store != nullptr) option.store(options, value);
  if (!option.exports.variable.empty()) {
    options.exported.insert_or_assign(std::string(option.exports.variable), value);
  }
  if (!option.replaced_by.empty()) {
    options.warnings.push_back(
        fmt::format("DeprecationWarning: {} is now spelled {}", option.name(), option.replaced_by));
  }
}

}  // namespace hvd::launcher
