#include "launcher/cli/flags.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <map>

#include "launcher/plan/input_text.h"

namespace hvd::launcher {
namespace {

CLI::Option* declare(CLI::App& parser, const OptionSpec& option, std::vector<Setting>& settings) {
  const std::string name(option.name());
  const auto record = [&option, &settings](const std::string& text) {
    settings.push_back({&option, text, std::string(option.names.front())});
  };
  if (!option.takes_value()) return parser.add_flag_callback(name, [record] { record(""); });
  CLI::Option* declared = parser.add_option_function<std::string>(name, record);
  return option.is_repeatable ? declared->trigger_on_parse() : declared->take_last();
}

void declare_table(CLI::App& parser, std::vector<Setting>& settings) {
  std::map<std::string_view, std::vector<CLI::Option*>> rivals;
  for (const OptionSpec* option : all_options()) {
    CLI::Option* declared = declare(parser, *option, settings);
    const std::string_view label =
        option->exclusive_label.empty() ? option->config.path : option->exclusive_label;
    if (label.empty()) continue;
    for (CLI::Option* rival : rivals[label]) declared->excludes(rival);
    rivals[label].push_back(declared);
  }
}

}  // namespace

std::vector<Setting> read_flags(const std::vector<std::string>& words) {
  std::vector<Setting> settings;
  CLI::App parser;
  parser.set_help_flag();  // The option table has its own --help.
  declare_table(parser, settings);
  try {
    parser.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::ParseError& error) {
    throw input_error(error.what());
  }
  return settings;
}

}  // namespace hvd::launcher
