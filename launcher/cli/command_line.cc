#include "launcher/cli/command_line.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/variables.h"
#include "launcher/cli/config_file.h"
#include "launcher/cli/flags.h"
#include "launcher/cli/spelling.h"
#include "launcher/plan/host_choice.h"

namespace hvd::launcher {
namespace {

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
  if (options.mode != Mode::kStatus && (status.pid || status.as_json || status.with_stacks)) {
    throw input_error("--pid, --json and --stacks go with --status");
  }
  if (options.mode == Mode::kStatus && !split.command.empty()) {
    throw input_error("--status takes no command; to pick one of several jobs, add --pid PID");
  }
}

void settle_elastic(Options& options) {
  ElasticOptions& elastic = options.elastic;
  if (!elastic.is_on()) return;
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
                           const FileReader& read) {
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
  choose_hosts(options, environment, read);
  settle_elastic(options);
  if (options.command.empty() && (mode == Mode::kRun || mode == Mode::kDryRun)) {
    throw input_error("no command to run: write it last, as in horovodrun -np 4 python train.py");
  }
  return options;
}

}  // namespace hvd::launcher
