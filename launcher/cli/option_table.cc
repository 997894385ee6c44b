#include "launcher/cli/option_table.h"

#include <array>
#include <limits>

#include "common/variables.h"

namespace hvd::launcher {
namespace {

constexpr std::int64_t kMebibyte = std::int64_t{1} << 20;
constexpr std::int64_t kMaxInt = std::numeric_limits<int>::max();

template <auto member, auto constant>
void set(Options& options, const std::string& /*value*/) {
  options.*member = constant;
}

template <auto member>
void set_integer(Options& options, const std::string& value) {
  options.*member = std::stoi(value);
}

void set_hosts(Options& options, const std::string& value) {
  options.hosts = parse_host_list(value);
}

std::vector<OptionSpec> placement_options() {
  return {
      {.names = {"-np", "--num-proc"},
       .value = IntegerValue{1, kMaxRanks},
       .placeholder = "N",
       .help = "How many processes (ranks) to start. Required.",
       .store = set_integer<&Options::process_count>},
      {.names = {"-H", "--hosts"},
       .value = TextValue{},
       .placeholder = "HOST:SLOTS,...",
       .help = "Where to start them, filling each host before the next. Every host must be this "
               "machine. Default: localhost:N.",
       .store = set_hosts},
      {.names = {"--gloo"},
       .help = "Let horovodrun start the ranks itself, without MPI. This is the default."},
  };
}

std::vector<OptionSpec> output_options() {
  constexpr std::string_view kLogTime = "log time";
  return {
      {.names = {"--verbose"},
       .help = "Say what is started where, and which backend the ranks choose.",
       .exports = {variables::kVerbose, "1"},
       .store = set<&Options::verbose, true>},
      {.names = {"-prefix-timestamp", "--prefix-output-with-timestamp"},
       .help = "Put the time before every line that a rank prints.",
       .store = set<&Options::timestamps, true>},
      {.names = {"--log-level"},
       .value = ChoiceValue{{"TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"}},
       .placeholder = "LEVEL",
       .help = "The least severe log lines to show. Default: WARNING.",
       .exports = {variables::kLogLevel}},
      {.names = {"--log-with-timestamp"},
       .help = "Show the time in log lines. This is the default.",
       .exports = {variables::kLogHideTime, "0"},
       .exclusive_label = kLogTime},
      {.names = {"--log-without-timestamp"},
       .help = "Leave the time out of log lines.",
       .exports = {variables::kLogHideTime, "1"},
       .exclusive_label = kLogTime},
      {.names = {"--no-log-hide-timestamp"},
       .exports = {variables::kLogHideTime, "0"},
       .exclusive_label = kLogTime,
       .replaced_by = "--log-with-timestamp"},
      {.names = {"--log-hide-timestamp"},
       .exports = {variables::kLogHideTime, "1"},
       .exclusive_label = kLogTime,
       .replaced_by = "--log-without-timestamp"},
  };
}

std::vector<OptionSpec> tuning_options() {
  return {
      {.names = {"--fusion-threshold-mb"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "MIB",
       .help = "The most data to fuse into one transfer; 0 turns fusion off.",
       .exports = {.variable = "HOROVOD_FUSION_THRESHOLD", .unit = kMebibyte}},
      {.names = {"--cache-capacity"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "N",
       .help = "How many repeated operations to remember, so that they are agreed on faster; 0 "
               "turns the cache off.",
       .exports = {"HOROVOD_CACHE_CAPACITY"}},
  };
}

std::vector<OptionSpec> information_options() {
  return {
      {.names = {"-h", "--help"},
       .help = "Show this text.",
       .store = set<&Options::mode, Mode::kHelp>},
      {.names = {"-v", "--version"},
       .help = "Show the version.",
       .store = set<&Options::mode, Mode::kVersion>},
      {.names = {"-cb", "--check-build"},
       .help = "Show which frameworks and backends are installed.",
       .store = set<&Options::mode, Mode::kCheckBuild>},
  };
}

// clang-format off
constexpr auto kUnsupported = std::to_array<std::string_view>({
    "-hostfile", "--hostfile", "--config-file", "--output-filename", "--disable-cache",
    "--start-timeout", "--network-interface", "--network-interfaces",
    "-p", "--ssh-port", "-i", "--ssh-identity-file",
    "--mpi", "--jsrun", "--mpi-args", "--binding-args", "--tcp",
    "--mpi-threads-disable", "--no-mpi-threads-disable",
    "--host-discovery-script", "--min-np", "--min-num-proc", "--max-np", "--max-num-proc",
    "--slots-per-host", "--elastic-timeout", "--reset-limit", "--blacklist-cooldown-range",
    "--cycle-time-ms", "--num-nccl-streams", "--thread-affinity", "--gloo-timeout-seconds",
    "--hierarchical-allreduce", "--no-hierarchical-allreduce",
    "--hierarchical-allgather", "--no-hierarchical-allgather",
    "--torus-allreduce", "--no-torus-allreduce",
    "--autotune", "--no-autotune", "--autotune-log-file", "--autotune-warmup-samples",
    "--autotune-steps-per-sample", "--autotune-bayes-opt-max-samples",
    "--autotune-gaussian-process-noise",
    "--timeline-filename", "--timeline-mark-cycles", "--no-timeline-mark-cycles",
    "--stall-check", "--no-stall-check", "--stall-check-warning-time-seconds",
    "--stall-check-shutdown-time-seconds",
});
// clang-format on

}  // namespace

const std::vector<OptionGroup>& option_table() {
  static const std::vector<OptionGroup> table{
      {"Processes and hosts", placement_options()},
      {"Output", output_options()},
      {"Tuning", tuning_options()},
      {"Information", information_options()},
  };
  return table;
}

std::span<const std::string_view> unsupported_options() { return kUnsupported; }

}  // namespace hvd::launcher
