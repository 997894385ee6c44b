#include "launcher/cli/option_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "common/variables.h"
#include "launcher/system/text.h"

namespace hvd::launcher {
namespace {

constexpr std::int64_t kMebibyte = std::int64_t{1} << 20;
constexpr std::int64_t kMaxInt = std::numeric_limits<int>::max();
constexpr std::string_view kAutotune = "HOROVOD_AUTOTUNE";
constexpr std::string_view kTimeline = "HOROVOD_TIMELINE";
constexpr std::string_view kHostSource = "hosts";
constexpr std::string_view kAction = "action";

template <auto member, auto constant>
void set(Options& options, const std::string& /*value*/) {
  options.*member = constant;
}

template <auto member>
void set_text(Options& options, const std::string& value) {
  options.*member = value;
}

template <auto part, auto member>
void set_text_in(Options& options, const std::string& value) {
  options.*part.*member = value;
}

template <auto part, auto member>
void set_number_in(Options& options, const std::string& value) {
  options.*part.*member = std::stoi(value);
}

template <auto part, auto member>
void switch_on_in(Options& options, const std::string& /*value*/) {
  options.*part.*member = true;
}

void set_cooldown(Options& options, const std::string& value) {
  options.elastic.cooldown_seconds = {std::stoi(value), std::stoi(value.substr(value.find(' ')))};
}

void set_binding(Options& options, const std::string& value) {
  options.binding = Binding::kNone;
  if (value == "core") options.binding = Binding::kCore;
  if (value == "numa") options.binding = Binding::kNuma;
}

void add_interfaces(Options& options, const std::string& value) {
  std::string& list = options.exported[std::string(variables::kInterfaces)];
  std::vector<std::string> names = split_list(list);
  if (split_list(value).empty()) throw input_error("--network-interfaces names no interface");
  for (const std::string& name : split_list(value)) {
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  list = fmt::format("{}", fmt::join(names, ","));
}

void add_one_interface(Options& options, const std::string& value) {
  if (split_list(value).size() > 1) {
    options.warnings.emplace_back(
        "DeprecationWarning: give a list to --network-interfaces, not --network-interface");
  }
  add_interfaces(options, value);
}

std::vector<OptionSpec> placement_options() {
  return {
      {.names = {"-np", "--num-proc"},
       .value = IntegerValue{1, kMaxRanks},
       .placeholder = "N",
       .help = "How many processes (ranks) to start. In a scheduler's job the default is one "
               "for each slot; elsewhere it is required.",
       .store = [](Options& options,
                   const std::string& value) { options.process_count = std::stoi(value); }},
      {.names = {"-H", "--hosts"},
       .value = TextValue{.may_be_empty = true},
       .placeholder = "HOST:SLOTS,...",
       .help = "Where to start them, filling each host before the next. Default: the scheduler's "
               "allocation, or else localhost:N.",
       .store = [](Options& options,
                   const std::string& value) { options.hosts = parse_host_list(value); },
       .exclusive_label = kHostSource},
      {.names = {"-hostfile", "--hostfile"},
       .value = TextValue{},
       .placeholder = "FILE",
       .help = "Read the hosts from lines such as 'node1 slots=4'.",
       .store = set_text<&Options::hostfile>,
       .exclusive_label = kHostSource},
      {.names = {"--bind-to"},
       .value = ChoiceValue{{"core", "numa", "none"}},
       .placeholder = "UNIT",
       .help = "Give the ranks of a host separate cores or NUMA nodes.",
       .store = set_binding,
       .is_ours = true},
      {.names = {"--torch-backend"},
       .value = ChoiceValue{{"hvd"}},
       .placeholder = "hvd",
       .help = "Run the script's torch.distributed groups on Roundel, in place of gloo or nccl.",
       .exports = {variables::kTorchBackend},
       .is_ours = true},
      {.names = {"--start-timeout"},
       .value = IntegerValue{1, kMaxInt},
       .placeholder = "SECONDS",
       .help = "How long hosts may take to answer, and ranks to call init.",
       .exports = {variables::kStartTimeout}},
      {.names = {"--grace-period"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "SECONDS",
       .help = "How long ranks get between being asked to end and SIGKILL. Default: 5, or 120 with "
               "--resume-dir, but all the time that a scheduler or Kubernetes gives when it ends "
               "the job.",
       .store =
           [](Options& options, const std::string& value) {
             options.grace_period = std::chrono::seconds(std::stoi(value));
           },
       .is_ours = true},
      {.names = {"--config-file"},
       .value = TextValue{},
       .placeholder = "FILE",
       .help = "Read options from YAML. Those on the command line win."},
  };
}

std::vector<OptionSpec> remote_options() {
  return {
      {.names = {"-p", "--ssh-port"},
       .value = IntegerValue{1, 65535},
       .placeholder = "PORT",
       .help = "The SSH port of every host.",
       .store = [](Options& options,
                   const std::string& value) { options.remote.ssh_port = std::stoi(value); }},
      {.names = {"-i", "--ssh-identity-file"},
       .value = TextValue{},
       .placeholder = "FILE",
       .help = "The private key to log in with.",
       .store = set_text_in<&Options::remote, &RemoteOptions::ssh_identity_file>},
      {.names = {"--rsh"},
       .value = TextValue{},
       .placeholder = "CMD",
       .help = "Reach other hosts by CMD HOST COMMAND, instead of SSH.",
       .store = set_text_in<&Options::remote, &RemoteOptions::shell>,
       .is_ours = true},
      {.names = {"--agent-command"},
       .value = TextValue{},
       .placeholder = "CMD",
       .help = "How to run horovodrun on other hosts. Default: by the path that it has here.",
       .store = set_text_in<&Options::remote, &RemoteOptions::agent_command>,
       .is_ours = true},
      {.names = {"--network-interfaces"},
       .value = TextValue{},
       .placeholder = "A,B",
       .help = "The only interfaces to use between hosts. Sets HOROVOD_GLOO_IFACE, and "
               "NCCL_SOCKET_IFNAME unless that is set.",
       .store = add_interfaces,
       .is_repeatable = true},
      {.names = {"--network-interface"},
       .value = TextValue{},
       .placeholder = "NAME",
       .help = "Add one interface to that list.",
       .store = add_one_interface,
       .is_repeatable = true},
      {.names = {"--port-range"},
       .value = PortRangeValue{},
       .placeholder = "LOW-HIGH",
       .help = "The only TCP ports to listen on, on every host, for a firewall.",
       .exports = {variables::kPortRange},
       .config = {"library_options.port_range"},
       .is_ours = true},
      {.names = {"--gloo-timeout-seconds"},
       .value = IntegerValue{1, kMaxInt},
       .placeholder = "SECONDS",
       .help = "How long a rank, a host or a link may be silent. It never limits a rank that is "
               "only slow. Default: 30.",
       .exports = {variables::kSilenceLimit},
       .config = {"library_options.gloo_timeout_seconds"}},
  };
}

std::vector<OptionSpec> controller_options() {
  constexpr std::string_view kNoThreads = "HOROVOD_MPI_THREADS_DISABLE";
  return {
      {.names = {"--gloo"},
       .help = "Let horovodrun start the ranks itself. This is the default.",
       .config = {"controller", "gloo"}},
      {.names = {"--mpi"},
       .help = "Hand the job over to mpirun.",
       .config = {"controller", "mpi"},
       .store = set<&Options::controller, Controller::kMpi>},
      {.names = {"--jsrun"},
       .help = "Hand the job over to LSF's jsrun.",
       .config = {"controller"},
       .store = set<&Options::controller, Controller::kJsrun>},
      {.names = {"--mpi-args"},
       .value = TextValue{.may_be_empty = true},
       .placeholder = "WORDS",
       .help = "More arguments for mpirun, as in --mpi-args='-mca pml ucx'.",
       .store = set_text_in<&Options::mpi, &MpiOptions::arguments>},
      {.names = {"--binding-args"},
       .value = TextValue{.may_be_empty = true},
       .placeholder = "WORDS",
       .help = "Arguments for mpirun or jsrun, in place of the default binding.",
       .store = set_text_in<&Options::mpi, &MpiOptions::binding_arguments>},
      {.names = {"--tcp"},
       .help = "Keep NCCL and Spectrum MPI off InfiniBand.",
       .exports = {"NCCL_IB_DISABLE", "1"},
       .store = [](Options& options, const std::string& /*value*/) { options.mpi.use_tcp = true; }},
      {.names = {"--mpi-threads-disable"},
       .help = "Start MPI without support for threads.",
       .exports = {kNoThreads, "1"},
       .config = {"library_options.mpi_threads_disable", "true"}},
      {.names = {"--no-mpi-threads-disable"},
       .exports = {kNoThreads, "0"},
       .config = {"library_options.mpi_threads_disable", "false"}},
  };
}

std::vector<OptionSpec> elastic_options() {
  constexpr auto kElastic = &Options::elastic;
  return {
      {.names = {"--host-discovery-script"},
       .value = TextValue{},
       .placeholder = "CMD",
       .help = "Make the job elastic, on the hosts that CMD prints: one HOST:SLOTS a line. It is "
               "run every second, and -np is how many slots are needed to start.",
       .store = set_text_in<kElastic, &ElasticOptions::discovery_script>,
       .exclusive_label = kHostSource},
      {.names = {"--min-np", "--min-num-proc"},
       .value = IntegerValue{1, kMaxRanks},
       .placeholder = "N",
       .help = "Make the job elastic. With fewer ranks than this, it waits. Default: -np.",
       .store = set_number_in<kElastic, &ElasticOptions::min_count>},
      {.names = {"--max-np", "--max-num-proc"},
       .value = IntegerValue{1, kMaxRanks},
       .placeholder = "N",
       .help = "The most ranks to run. Default: one on every slot.",
       .store = set_number_in<kElastic, &ElasticOptions::max_count>},
      {.names = {"--slots-per-host"},
       .value = IntegerValue{1, kMaxRanks},
       .placeholder = "N",
       .help = "For a discovered host that has no :SLOTS. Default: 1.",
       .store = set_number_in<kElastic, &ElasticOptions::slots_per_host>},
      {.names = {"--elastic-timeout"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "SECONDS",
       .help = "How long to wait for enough slots, at the start and at each reset. Default: 600.",
       .exports = {variables::kElasticTimeout}},
      {.names = {"--reset-limit"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "N",
       .help = "How often the ranks may change. Default: no limit.",
       .store = set_number_in<kElastic, &ElasticOptions::reset_limit>},
      {.names = {"--blacklist-cooldown-range"},
       .value = RangeValue{1, 3600},
       .placeholder = "MIN MAX",
       .help = "Try a blacklisted host again after this many seconds, and later each time. "
               "Default: never.",
       .store = set_cooldown},
      {.names = {"--resume-dir"},
       .value = TextValue{},
       .placeholder = "DIR",
       .help = "Keep the last commit of hvd.elastic.run in this folder, which all hosts share, and "
               "resume from it. The job need not be elastic.",
       .store = set_text<&Options::resume_directory>,
       .is_ours = true},
      {.names = {"--resume-interval"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "SECONDS",
       .help = "How often to write it in the background. Default: 180.",
       .exports = {"HOROVOD_RESUME_INTERVAL"},
       .is_ours = true},
  };
}

std::vector<OptionSpec> output_options() {
  constexpr std::string_view kLogTime = "logging.with_timestamp";
  return {
      {.names = {"--verbose"},
       .help = "Say what is started where, and which backend the ranks choose.",
       .exports = {variables::kVerbose, "1"},
       .store = set<&Options::verbose, true>},
      {.names = {"-prefix-timestamp", "--prefix-output-with-timestamp"},
       .help = "Put the time before every line that a rank prints.",
       .store = set<&Options::timestamps, true>},
      {.names = {"--output-filename"},
       .value = TextValue{},
       .placeholder = "DIR",
       .help = "Also write each rank's output to DIR/rank.R/stdout and stderr.",
       .store = set_text<&Options::output_directory>},
      {.names = {"--stdin"},
       .value = IntegerValue{0, kMaxRanks - 1},
       .placeholder = "RANK",
       .help = "The rank that gets the standard input, as for a debugger. Default: 0.",
       .store = [](Options& options,
                   const std::string& value) { options.stdin_rank = std::stoi(value); },
       .is_ours = true},
      {.names = {"--log-level"},
       .value = ChoiceValue{{"TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"}},
       .placeholder = "LEVEL",
       .help = "The least severe log lines to show. Default: WARNING.",
       .exports = {variables::kLogLevel},
       .config = {"logging.level"}},
      {.names = {"--log-with-timestamp"},
       .help = "Show the time in log lines. This is the default.",
       .exports = {variables::kLogHideTime, "0"},
       .config = {kLogTime, "true"}},
      {.names = {"--log-without-timestamp"},
       .help = "Leave the time out of log lines.",
       .exports = {variables::kLogHideTime, "1"},
       .config = {kLogTime, "false"}},
      {.names = {"--no-log-hide-timestamp"},
       .exports = {variables::kLogHideTime, "0"},
       .config = {kLogTime, "true"},
       .replaced_by = "--log-with-timestamp"},
      {.names = {"--log-hide-timestamp"},
       .exports = {variables::kLogHideTime, "1"},
       .config = {kLogTime, "false"},
       .replaced_by = "--log-without-timestamp"},
  };
}

std::vector<OptionSpec> tuning_options() {
  return {
      {.names = {"--fusion-threshold-mb"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "MIB",
       .help = "The most data to fuse into one transfer; 0 turns fusion off.",
       .exports = {.variable = "HOROVOD_FUSION_THRESHOLD", .unit = kMebibyte},
       .config = {"params.fusion_threshold_mb"}},
      {.names = {"--cache-capacity"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "N",
       .help = "How many repeated operations to remember, so that they are agreed on faster; 0 "
               "turns the cache off.",
       .exports = {"HOROVOD_CACHE_CAPACITY"},
       .config = {"params.cache_capacity"}},
      {.names = {"--thread-affinity"},
       .value = CoreListValue{},
       .placeholder = "CORE,...",
       .help = "A core for the background thread of each local rank.",
       .exports = {"HOROVOD_THREAD_AFFINITY"},
       .config = {"library_options.thread_affinity"}},
  };
}

std::vector<OptionSpec> engine_options() {
  return {
      {.names = {"--disable-cache"}, .help = "Nothing is remembered between runs anyway."},
      {.names = {"--cycle-time-ms"},
       .value = RealValue{0, kMaxInt},
       .placeholder = "MS",
       .exports = {"HOROVOD_CYCLE_TIME"},
       .config = {"params.cycle_time_ms"}},
      {.names = {"--hierarchical-allreduce"},
       .exports = {"HOROVOD_HIERARCHICAL_ALLREDUCE", "1"},
       .config = {"params.hierarchical_allreduce", "true"}},
      {.names = {"--no-hierarchical-allreduce"},
       .exports = {"HOROVOD_HIERARCHICAL_ALLREDUCE", "0"},
       .config = {"params.hierarchical_allreduce", "false"}},
      {.names = {"--hierarchical-allgather"},
       .exports = {"HOROVOD_HIERARCHICAL_ALLGATHER", "1"},
       .config = {"params.hierarchical_allgather", "true"}},
      {.names = {"--no-hierarchical-allgather"},
       .exports = {"HOROVOD_HIERARCHICAL_ALLGATHER", "0"},
       .config = {"params.hierarchical_allgather", "false"}},
      {.names = {"--torus-allreduce"},
       .exports = {"HOROVOD_TORUS_ALLREDUCE", "1"},
       .config = {"params.torus_allreduce", "true"}},
      {.names = {"--no-torus-allreduce"},
       .exports = {"HOROVOD_TORUS_ALLREDUCE", "0"},
       .config = {"params.torus_allreduce", "false"}},
      {.names = {"--num-nccl-streams"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "N",
       .exports = {"HOROVOD_NUM_NCCL_STREAMS"},
       .config = {"library_options.num_nccl_streams"}},
  };
}

std::vector<OptionSpec> autotune_options() {
  return {
      {.names = {"--autotune"},
       .help = "Accepted, but there is nothing to tune: no cycle time exists, and fusion adapts by "
               "itself.",
       .exports = {kAutotune, "1"},
       .config = {"autotune.enabled", "true"}},
      {.names = {"--no-autotune"},
       .help = "Sets nothing.",
       .config = {"autotune.enabled", "false"}},
      {.names = {"--autotune-log-file"},
       .value = TextValue{},
       .placeholder = "FILE",
       .exports = {.variable = "HOROVOD_AUTOTUNE_LOG", .only_with = kAutotune},
       .config = {"autotune.log_file"}},
      {.names = {"--autotune-warmup-samples"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "N",
       .exports = {.variable = "HOROVOD_AUTOTUNE_WARMUP_SAMPLES", .only_with = kAutotune},
       .config = {"autotune.warmup_samples"}},
      {.names = {"--autotune-steps-per-sample"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "N",
       .exports = {.variable = "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE", .only_with = kAutotune},
       .config = {"autotune.steps_per_sample"}},
      {.names = {"--autotune-bayes-opt-max-samples"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "N",
       .exports = {.variable = "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES", .only_with = kAutotune},
       .config = {"autotune.bayes_opt_max_samples"}},
      {.names = {"--autotune-gaussian-process-noise"},
       .value = RealValue{0, 1},
       .placeholder = "X",
       .exports = {.variable = "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE", .only_with = kAutotune},
       .config = {"autotune.gaussian_process_noise"}},
  };
}

std::vector<OptionSpec> timeline_options() {
  return {
      {.names = {"--timeline-filename"},
       .value = TextValue{},
       .placeholder = "FILE",
       .help = "Record the operations of all ranks there, as Chrome trace JSON.",
       .exports = {kTimeline},
       .config = {"timeline.filename"}},
      {.names = {"--timeline-mark-cycles"},
       .help = "Also mark each round of negotiation.",
       .exports = {.variable = "HOROVOD_TIMELINE_MARK_CYCLES",
                   .constant = "1",
                   .only_with = kTimeline},
       .config = {"timeline.mark_cycles", "true"}},
      {.names = {"--no-timeline-mark-cycles"},
       .exports = {.variable = "HOROVOD_TIMELINE_MARK_CYCLES",
                   .constant = "0",
                   .only_with = kTimeline},
       .config = {"timeline.mark_cycles", "false"}},
  };
}

std::vector<OptionSpec> stall_options() {
  return {
      {.names = {"--stall-check"},
       .help = "Report operations that only some ranks have started. This is the default.",
       .exports = {variables::kNoStallCheck, "0"},
       .config = {"stall_check.enabled", "true"}},
      {.names = {"--no-stall-check"},
       .help = "Neither report them, nor end the job for them.",
       .exports = {variables::kNoStallCheck, "1"},
       .config = {"stall_check.enabled", "false"}},
      {.names = {"--stall-check-warning-time-seconds"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "SECONDS",
       .help = "How long they may wait before each report. Default: 60.",
       .exports = {variables::kStallWarning},
       .config = {"stall_check.warning_time_seconds"}},
      {.names = {"--stall-check-shutdown-time-seconds"},
       .value = IntegerValue{0, kMaxInt},
       .placeholder = "SECONDS",
       .help = "How long they may wait before the job is ended. 0 means never. By default only a "
               "deadlock ends it, after 600.",
       .exports = {variables::kStallShutdown},
       .config = {"stall_check.shutdown_time_seconds"}},
  };
}

std::vector<OptionSpec> information_options() {
  return {
      {.names = {"-cb", "--check-build"},
       .help = "Show which frameworks and backends are installed. With --verbose, try each one.",
       .store = set<&Options::mode, Mode::kCheckBuild>,
       .exclusive_label = kAction},
      {.names = {"--check-hosts"},
       .help = "Try every host, and show what works. It needs neither -np nor a command.",
       .store = set<&Options::mode, Mode::kCheckHosts>,
       .exclusive_label = kAction,
       .is_ours = true},
      {.names = {"--dry-run"},
       .help = "Show the plan, and start nothing.",
       .store = set<&Options::mode, Mode::kDryRun>,
       .exclusive_label = kAction,
       .is_ours = true},
      {.names = {"--print-address"},
       .help = "Show the addresses at which the ranks could reach this machine, and start nothing.",
       .store = set<&Options::mode, Mode::kPrintAddress>,
       .exclusive_label = kAction,
       .is_ours = true},
      {.names = {"--print-library"},
       .help = "Show the path of the libhvd that was installed with this horovodrun.",
       .store = set<&Options::mode, Mode::kPrintLibrary>,
       .exclusive_label = kAction,
       .is_ours = true},
      {.names = {"--status"},
       .help = "Show what each rank is doing, in your jobs on this machine and across the cluster.",
       .store = set<&Options::mode, Mode::kStatus>,
       .exclusive_label = kAction,
       .is_ours = true},
      {.names = {"--pid"},
       .value = IntegerValue{1, kMaxInt},
       .placeholder = "PID",
       .help = "With --status: only the job of this horovodrun.",
       .store = set_number_in<&Options::status, &StatusOptions::pid>,
       .is_ours = true},
      {.names = {"--job"},
       .value = TextValue{},
       .placeholder = "ID",
       .help = "With --status: only the job with this ID, such as the scheduler's.",
       .store = set_text_in<&Options::status, &StatusOptions::job>,
       .is_ours = true},
      {.names = {"--watch"},
       .help = "With --status: refresh until Ctrl-C.",
       .store = switch_on_in<&Options::status, &StatusOptions::watches>,
       .is_ours = true},
      {.names = {"--json"},
       .help = "With --status: JSON instead of a table.",
       .store = switch_on_in<&Options::status, &StatusOptions::as_json>,
       .is_ours = true},
      {.names = {"--stacks"},
       .help = "With --status: also each rank's Python stacks.",
       .store = switch_on_in<&Options::status, &StatusOptions::with_stacks>,
       .is_ours = true},
      {.names = {"-v", "--version"},
       .help = "Show the version.",
       .store = set<&Options::mode, Mode::kVersion>},
      {.names = {"-h", "--help"},
       .help = "Show this text.",
       .store = set<&Options::mode, Mode::kHelp>},
  };
}

}  // namespace

const std::vector<OptionGroup>& option_table() {
  static const std::vector<OptionGroup> table{
      {"Processes and hosts", placement_options()},
      {"Reaching other hosts", remote_options()},
      {"Who starts the ranks", controller_options()},
      {"Elastic jobs", elastic_options()},
      {"Output", output_options()},
      {"Stalls", stall_options()},
      {"Timeline", timeline_options()},
      {"Tuning", tuning_options()},
      {"Information", information_options()},
      {"Horovod's engine (no effect in this version)", engine_options()},
      {"Autotuning (no effect)", autotune_options()},
  };
  return table;
}

const std::vector<const OptionSpec*>& all_options() {
  static const std::vector<const OptionSpec*> options = [] {
    std::vector<const OptionSpec*> found;
    for (const OptionGroup& group : option_table()) {
      for (const OptionSpec& option : group.options) found.push_back(&option);
    }
    return found;
  }();
  return options;
}

}  // namespace hvd::launcher
