#include "launcher/cli/command_line.h"

#include <fmt/format.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <map>

#include "common/error.h"
#include "launcher/cli/option_table.h"
#include "launcher/cli/spelling.h"

namespace hvd::launcher {
namespace {

Error usage_error(const std::string& message) { return {ErrorKind::kInvalidArgument, message}; }

// CLI11's own conversion would read 010 as eight.
std::int64_t checked_integer(const OptionSpec& option, const IntegerValue& range,
                             const std::string& text) {
  const auto number = parse_integer(text);
  if (number && *number >= range.min && *number <= range.max) return *number;
  throw usage_error(fmt::format("{}={} must be >= {} and <= {}{}", option.names.front(), text,
                                range.min, range.max, number ? "" : ", and a whole number"));
}

std::string checked_choice(const OptionSpec& option, const ChoiceValue& choice,
                           const std::string& text) {
  const auto word = std::ranges::find(choice.words, to_lower(text), to_lower);
  if (word != choice.words.end()) return *word;
  throw usage_error(fmt::format("{}={} must be one of {}", option.names.front(), text,
                                fmt::join(choice.words, ", ")));
}

// The value as the option's store and its variable get it.
std::string checked_value(const OptionSpec& option, const std::string& text) {
  if (const auto* range = std::get_if<IntegerValue>(&option.value)) {
    return std::to_string(checked_integer(option, *range, text) * option.exports.unit);
  }
  if (const auto* choice = std::get_if<ChoiceValue>(&option.value)) {
    return checked_choice(option, *choice, text);
  }
  return option.takes_value() ? text : std::string(option.exports.constant);
}

void apply_option(const OptionSpec& option, const std::string& text, Options& options) {
  const std::string value = checked_value(option, text);
  if (option.store != nullptr) option.store(options, value);
  if (!option.exports.variable.empty()) {
    options.exported.insert_or_assign(std::string(option.exports.variable), value);
  }
  if (!option.replaced_by.empty()) {
    options.warnings.push_back(
        fmt::format("DeprecationWarning: {} is now spelled {}", option.name(), option.replaced_by));
  }
}

CLI::Option* declare(CLI::App& parser, const OptionSpec& option, Options& options) {
  const std::string name(option.name());
  if (!option.takes_value()) {
    return parser.add_flag_callback(name, [&] { apply_option(option, "", options); });
  }
  const auto on_value = [&](const std::string& text) { apply_option(option, text, options); };
  return parser.add_option_function<std::string>(name, on_value)->take_last();
}

void declare_table(CLI::App& parser, Options& options) {
  std::map<std::string_view, std::vector<CLI::Option*>> rivals;
  for (const OptionGroup& group : option_table()) {
    for (const OptionSpec& option : group.options) {
      CLI::Option* declared = declare(parser, option, options);
      if (option.exclusive_label.empty()) continue;
      for (CLI::Option* rival : rivals[option.exclusive_label]) declared->excludes(rival);
      rivals[option.exclusive_label].push_back(declared);
    }
  }
}

Options parse_options(const std::vector<std::string>& words) {
  Options options;
  CLI::App parser;
  parser.set_help_flag();  // The table has its own.
  declare_table(parser, options);
  try {
    parser.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::ParseError& error) {
    throw usage_error(error.what());
  }
  return options;
}

// Like env(1), except that a path such as runs/lr=0.1/train is a command.
bool is_assignment(const std::string& word) {
  const std::size_t end = word.find_first_of("=/ ");
  return end != std::string::npos && end > 0 && word[end] == '=';
}

void store_command(const std::vector<std::string>& words, Options& options) {
  auto word = words.begin();
  for (; word != words.end() && is_assignment(*word); ++word) {
    const std::size_t equals = word->find('=');
    options.assigned.insert_or_assign(word->substr(0, equals), word->substr(equals + 1));
  }
  options.command.assign(word, words.end());
}

}  // namespace

Options parse_command_line(std::span<const std::string> arguments) {
  const SplitArguments split = split_arguments(arguments);
  Options options = parse_options(split.options);
  store_command(split.command, options);
  if (options.mode != Mode::kRun) return options;
  if (options.process_count == 0) {
    throw usage_error("-np is required, before the command: horovodrun -np 4 python train.py");
  }
  if (options.command.empty()) {
    throw usage_error("no command to run: write it last, as in horovodrun -np 4 python train.py");
  }
  return options;
}

}  // namespace hvd::launcher
