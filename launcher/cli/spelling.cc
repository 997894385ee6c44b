#include "launcher/cli/spelling.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <string_view>

#include "launcher/cli/option_table.h"
#include "launcher/plan/input_text.h"

namespace hvd::launcher {
namespace {

struct Match {
  std::string_view name;
  const OptionSpec* option = nullptr;
  std::optional<std::string_view> attached_value;
};

// A negative number is a value, and gets a better error from the range check.
bool looks_like_option(std::string_view word) {
  return word.size() > 1 && word[0] == '-' && (word[1] < '0' || word[1] > '9');
}

// Returns at most one name for each option.
template <typename Predicate>
std::vector<Match> names_where(Predicate fits, std::optional<std::string_view> value) {
  std::vector<Match> matches;
  for (const OptionSpec* option : all_options()) {
    const auto name = std::ranges::find_if(option->names, fits);
    if (name != option->names.end()) matches.push_back({*name, option, value});
  }
  return matches;
}

// Prefers an exact name, then an abbreviation, then a letter with its value attached (-Hnode:2).
std::vector<Match> candidates_for(std::string_view word) {
  const std::size_t equals = word.find('=');
  const std::string_view typed = word.substr(0, equals);
  std::optional<std::string_view> value;
  if (equals != std::string_view::npos) value = word.substr(equals + 1);
  if (typed == "-" || typed == "--") return {};

  auto matches = names_where([&](std::string_view name) { return name == typed; }, value);
  if (!matches.empty()) return matches;
  matches = names_where([&](std::string_view name) { return name.starts_with(typed); }, value);
  const auto is_ours = [](const Match& match) { return match.option->is_ours; };
  if (!std::ranges::all_of(matches, is_ours)) std::erase_if(matches, is_ours);
  if (!matches.empty()) return matches;
  matches =
      names_where([&](std::string_view name) { return name == word.substr(0, 2); }, word.substr(2));
  std::erase_if(matches, [](const Match& match) { return !match.option->takes_value(); });
  return matches;
}

Match identify(std::string_view word) {
  const std::vector<Match> matches = candidates_for(word);
  if (matches.empty()) throw input_error(fmt::format("unknown option '{}'", word));
  if (matches.size() > 1) {
    std::vector<std::string_view> names(matches.size());
    std::ranges::transform(matches, names.begin(), &Match::name);
    throw input_error(
        fmt::format("ambiguous option '{}': it could be {}", word, fmt::join(names, ", ")));
  }
  return matches[0];
}

// Returns the arguments that follow the option and its value.
std::span<const std::string> take_option(std::span<const std::string> arguments,
                                         std::vector<std::string>& options) {
  const Match match = identify(arguments[0]);
  options.emplace_back(match.option->name());
  if (!match.option->takes_value()) {
    if (match.attached_value) throw input_error(fmt::format("{} takes no value", match.name));
    return arguments.subspan(1);
  }
  if (match.attached_value) {
    options.emplace_back(*match.attached_value);
    return arguments.subspan(1);
  }
  // No option has a blank in its name, so --mpi-args "-x A" needs no equals sign.
  if (arguments.size() < 2 ||
      (looks_like_option(arguments[1]) && arguments[1].find(' ') == std::string::npos)) {
    throw input_error(
        fmt::format("{0} needs a value: {0} {1}", match.name, match.option->placeholder));
  }
  options.push_back(arguments[1]);
  if (std::holds_alternative<RangeValue>(match.option->value) && arguments.size() > 2) {
    options.back() += " " + arguments[2];
    return arguments.subspan(3);
  }
  return arguments.subspan(2);
}

}  // namespace

SplitArguments split_arguments(std::span<const std::string> arguments) {
  SplitArguments split;
  while (!arguments.empty() && looks_like_option(arguments[0])) {
    if (arguments[0] == "--") {
      arguments = arguments.subspan(1);
      break;
    }
    arguments = take_option(arguments, split.options);
  }
  split.command.assign(arguments.begin(), arguments.end());
  return split;
}

}  // namespace hvd::launcher
