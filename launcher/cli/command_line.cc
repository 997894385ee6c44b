#include "launcher/cli/command_line.h"

#include <fmt/core.h>
#include <fmt/format.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "common/variables.h"
#include "launcher/cli/config_file.h"
#include "launcher/cli/option_table.h"
#include "launcher/cli/setting.h"
#include "launcher/plan/allocation.h"

namespace hvd::launcher {
namespace {

// ---- Handles the spellings that Horovod accepts and CLI11 does not: long names after one dash,
// abbreviations, and a command that starts at the first positional word.

struct SplitArguments {
  std::vector<std::string> options;  // Full names, each followed by its value if it takes one.
  std::vector<std::string> command;  // As typed.
};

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

// ---- Reads the options of the command line with CLI11.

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

// `words` are full names and their values. Throws if two of the options exclude each other.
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

void apply_config_file(const std::vector<Setting>& flags, const FileReader& read,
                       Options& options) {
  const auto path = std::ranges::find(flags, "--config-file", &Setting::origin);
  if (path == flags.end()) return;
  const ConfigFile file = read_config_file(path->text, read);
  options.warnings.insert(options.warnings.end(), file.warnings.begin(), file.warnings.end());
  for (const Setting& setting : file.settings) {
    const bool is_overridden = std::ranges::any_of(flags, [&](const Setting& flag) {
      return flag.option->config.path == setting.option->config.path;
    });
    if (!is_overridden) apply_setting(setting, options);
  }
}

void settle_exports(const Environment& environment, Options& options) {
  Environment::Variables& exported = options.exported;
  for (const OptionSpec* option : all_options()) {
    const Export& exports = option->exports;
    if (!exports.only_with.empty() && !exported.contains(exports.only_with)) {
      exported.erase(std::string(exports.variable));
    }
  }
  const auto interfaces = exported.find(variables::kInterfaces);
  if (interfaces != exported.end() && !environment.text("NCCL_SOCKET_IFNAME")) {
    exported.emplace("NCCL_SOCKET_IFNAME", interfaces->second);
  }
}

// Warns now, so that the user does not find the file missing after the run.
void warn_of_missing_files(Options& options) {
  if (const auto log = Environment(options.exported).text("HOROVOD_AUTOTUNE_LOG")) {
    options.warnings.push_back(
        fmt::format("there is nothing to autotune, so {} will not be written", excerpt(*log)));
  }
}

void check_status_options(const SplitArguments& split, const Options& options) {
  const StatusOptions& status = options.status;
  if (options.mode != Mode::kStatus && (status.pid || !status.job.empty() || status.watches ||
                                        status.as_json || status.with_stacks)) {
    throw input_error("--job, --pid, --watch, --json and --stacks go with --status");
  }
  if (options.mode == Mode::kStatus && !split.command.empty()) {
    throw input_error(
        "--status takes no command; to pick one of several jobs, add --pid PID or --job ID");
  }
}

void check_resume_options(const Options& options) {
  if (options.resume_directory.empty()) {
    if (options.exported.contains("HOROVOD_RESUME_INTERVAL")) {
      throw input_error("--resume-interval goes with --resume-dir");
    }
  } else if (options.controller != Controller::kGloo) {
    throw input_error(
        "--resume-dir does not work with --mpi or --jsrun, which kill the ranks before they have "
        "written their state. Leave that option out: MPI_Init works without it");
  }
}

void settle_elastic(Options& options) {
  ElasticOptions& elastic = options.elastic;
  if (!elastic.is_on()) return;
  if (options.exported.contains(std::string(variables::kTorchBackend))) {
    throw input_error(
        "--torch-backend cannot be used in an elastic job, since the ranks of a torch.distributed "
        "group cannot change");
  }
  options.controller = Controller::kGloo;  // mpirun cannot replace a failed rank.
  options.exported.insert_or_assign("HOROVOD_ELASTIC", "1");
  elastic.min_count = elastic.min_count.value_or(options.process_count);
  if (*elastic.min_count > elastic.max_count.value_or(kMaxRanks)) {
    throw input_error(
        fmt::format("the minimum of {} ranks (--min-np, or else -np) is more than "
                    "--max-np {}",
                    *elastic.min_count, *elastic.max_count));
  }
  if (elastic.discovery_script.empty() && options.hosts.size() < 2) {
    throw input_error(
        "an elastic job on fixed hosts needs at least 2 hosts. For one, give "
        "--host-discovery-script instead, as in --host-discovery-script 'echo localhost:4'");
  }
}

}  // namespace

Options parse_command_line(std::span<const std::string> arguments, const Environment& environment,
                           const FileReader& read, const CommandRunner& run) {
  const SplitArguments split = split_arguments(arguments);
  const std::vector<Setting> flags = read_flags(split.options);
  Options options;
  for (const Setting& flag : flags) apply_setting(flag, options);
  const Mode mode = options.mode;
  if (mode == Mode::kHelp || mode == Mode::kVersion || mode == Mode::kCheckBuild ||
      mode == Mode::kPrintLibrary) {
    return options;
  }
  check_status_options(split, options);
  if (mode == Mode::kStatus) return options;

  store_command(split.command, options);
  apply_config_file(flags, read, options);
  settle_exports(environment, options);
  warn_of_missing_files(options);
  choose_hosts(options, environment, read, run);
  settle_elastic(options);
  check_resume_options(options);
  if (options.command.empty() && (mode == Mode::kRun || mode == Mode::kDryRun)) {
    throw input_error("no command to run: write it last, as in horovodrun -np 4 python train.py");
  }
  return options;
}

}  // namespace hvd::launcher
