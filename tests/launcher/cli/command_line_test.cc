#include <catch2/catch.hpp>
#include <set>
#include <sstream>

#include "launcher/cli/command_line.h"
#include "launcher/cli/help.h"
#include "launcher/cli/option_table.h"
#include "parsing.h"

namespace hvd::launcher {
namespace {

using Catch::Contains;

TEST_CASE("every spelling of the process count is understood") {
  const std::string spelling = GENERATE("-np 10", "-np=10", "-n 10", "--num-proc 10", "--num-p=10",
                                        "-np 010", "-np 3 -np 10");
  CHECK(parse(spelling + " train").process_count == 10);
}

TEST_CASE("every spelling of the host list is understood") {
  const std::string spelling = GENERATE("-H a:2", "-Ha:2", "-H=a:2", "--hosts a:2", "--hosts=a:2");
  CHECK(parse("-np 2 " + spelling + " train").hosts == std::vector<Host>{{"a", 2}});
}

TEST_CASE("the command starts at the first positional word") {
  const Options options = parse("-np 2 python t.py -np 3 --log --verbose -- -h");
  CHECK(options.command == Words{"python", "t.py", "-np", "3", "--log", "--verbose", "--", "-h"});
  CHECK(options.process_count == 2);
  CHECK_FALSE(options.verbose);
}

TEST_CASE("a separator before the command is dropped") {
  CHECK(parse("-np 2 -- -odd name").command == Words{"-odd", "name"});
}

TEST_CASE("only assignments before the command set variables") {
  const Options options = parse("-np 1 A=1 B= A=x=y runs/lr=1/train C=3");
  CHECK(options.assigned == Environment::Variables{{"A", "x=y"}, {"B", ""}});
  CHECK(options.command == Words{"runs/lr=1/train", "C=3"});
}

TEST_CASE("options export their variables, and absent ones export nothing") {
  CHECK(parse("-np 1 --gloo train").exported.empty());
  const Options options = parse(
      "-np 1 --fusion-threshold-mb 4096 --cache 0 --log-level info --log-without --verbose "
      "--prefix train");
  CHECK(options.timestamps);
  CHECK(options.exported == Environment::Variables{{"HOROVOD_FUSION_THRESHOLD", "4294967296"},
                                                   {"HOROVOD_CACHE_CAPACITY", "0"},
                                                   {"HOROVOD_LOG_LEVEL", "INFO"},
                                                   {"HOROVOD_LOG_HIDE_TIME", "1"},
                                                   {"HOROVOD_VERBOSE", "1"}});
}

TEST_CASE("each of Horovod's flags sets the variable that Horovod sets") {
  const auto [flag, name, value] = GENERATE(table<std::string, std::string, std::string>({
      {"--cycle-time-ms 3.5", "HOROVOD_CYCLE_TIME", "3.5"},
      {"--hierarchical-allreduce", "HOROVOD_HIERARCHICAL_ALLREDUCE", "1"},
      {"--no-hierarchical-allgather", "HOROVOD_HIERARCHICAL_ALLGATHER", "0"},
      {"--torus-allreduce", "HOROVOD_TORUS_ALLREDUCE", "1"},
      {"--autotune", "HOROVOD_AUTOTUNE", "1"},
      {"--timeline-filename DYNAMIC", "HOROVOD_TIMELINE", "DYNAMIC"},
      {"--no-stall-check", "HOROVOD_STALL_CHECK_DISABLE", "1"},
      {"--stall-check", "HOROVOD_STALL_CHECK_DISABLE", "0"},
      {"--stall-check-warning-time-seconds 7", "HOROVOD_STALL_CHECK_TIME_SECONDS", "7"},
      {"--stall-check-shutdown-time-seconds 8", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "8"},
      {"--mpi-threads-disable", "HOROVOD_MPI_THREADS_DISABLE", "1"},
      {"--num-nccl-streams 2", "HOROVOD_NUM_NCCL_STREAMS", "2"},
      {"--thread-affinity 0,4", "HOROVOD_THREAD_AFFINITY", "0,4"},
      {"--gloo-timeout-seconds=90", "HOROVOD_GLOO_TIMEOUT_SECONDS", "90"},
      {"--start-timeout 5", "HOROVOD_START_TIMEOUT", "5"},
      {"--port-range 5000-5099", "HOROVOD_PORT_RANGE", "5000-5099"},
      {"--tcp", "NCCL_IB_DISABLE", "1"},
  }));
  const Options options = parse("-np 1 " + flag + " train");
  CHECK(options.exported == Variables{{name, value}});
  CHECK(options.warnings.empty());
}

TEST_CASE("the details of autotuning and of the timeline count only when those are on") {
  const std::string details = "-np 1 --autotune-warmup-samples 4 --timeline-mark-cycles ";
  CHECK(parse(details + "--no-autotune --disable-cache train").exported.empty());
  CHECK(parse(details + "--autotune --timeline-filename t train").exported.size() == 4);
}

TEST_CASE("a file that will not be written gets a warning") {
  CHECK(parse("-np 1 --timeline-filename t.json --autotune --autotune-log-file a.csv x").warnings ==
        Words{"there is nothing to autotune, so 'a.csv' will not be written"});
}

TEST_CASE("interfaces add up, and reach NCCL unless the user chose for it") {
  const std::string line =
      "-np 1 --network-interface a --network-interface c,a --network-interfaces b train";
  CHECK(parse(line).exported ==
        Variables{{"HOROVOD_GLOO_IFACE", "a,c,b"}, {"NCCL_SOCKET_IFNAME", "a,c,b"}});
  CHECK_THAT(parse(line).warnings.at(0), Contains("DeprecationWarning"));
  CHECK_FALSE(parse(line, {{"NCCL_SOCKET_IFNAME", "ib0"}}).exported.contains("NCCL_SOCKET_IFNAME"));
}

TEST_CASE("the options for other hosts fill their fields") {
  const Options options =
      parse("-np 1 -p2201 -i key --rsh r --agent a --bind-to NUMA --grace 20 --output out train");
  CHECK(options.remote.ssh_port == 2201);
  CHECK(options.remote.ssh_identity_file == "key");
  CHECK(options.remote.shell == "r");
  CHECK(options.remote.agent_command == "a");
  CHECK(options.binding == Binding::kNuma);
  CHECK(options.grace_period == std::chrono::seconds(20));
  CHECK(options.output_directory == "out");
}

TEST_CASE("new options make no abbreviation of a Horovod option ambiguous") {
  CHECK(parse("--check").mode == Mode::kCheckBuild);
  CHECK(parse("-np 1 --bind=x train").mpi.binding_arguments == "x");
  CHECK(parse("-np 1 --d train").mode == Mode::kRun);
  CHECK(parse("-np 1 --pr train").timestamps);
  CHECK(parse("-np 1 --dr train").mode == Mode::kDryRun);
}

TEST_CASE("a value with a blank may start with a dash") {
  CHECK(parse_command_line(Words{"-np", "1", "--mpi-args", "-x A", "t"}).mpi.arguments == "-x A");
}

TEST_CASE("checking hosts covers all of them, and needs no command") {
  CHECK(parse("--check-hosts -H a:2,b:3").process_count == 5);
  CHECK(parse("--check-hosts").process_count == 1);
}

TEST_CASE("a deprecated option works, and names its successor") {
  const Options options = parse("-np 1 --no-log-hide-timestamp train");
  CHECK(options.exported.at("HOROVOD_LOG_HIDE_TIME") == "0");
  REQUIRE(options.warnings.size() == 1);
  CHECK_THAT(options.warnings[0], Contains("--log-with-timestamp"));
}

TEST_CASE("a discovery script or a minimum makes a job elastic, even with --mpi") {
  const Options options = parse(
      "-np 4 --mpi --host-discovery-script ./hosts --slots 8 --max-np 16 --reset-limit 0 "
      "--blacklist-cooldown-range 10 100 train");
  CHECK(options.controller == Controller::kGloo);
  CHECK(options.exported.at("HOROVOD_ELASTIC") == "1");
  CHECK(options.elastic.min_count == 4);
  CHECK(options.elastic.max_count == 16);
  CHECK(options.elastic.slots_per_host == 8);
  CHECK(options.elastic.reset_limit == 0);
  CHECK(options.elastic.cooldown_seconds == std::pair(10, 100));
  CHECK(options.command == Words{"train"});
  CHECK(parse("-np 2 --min-np 1 -H a,b train").elastic.is_on());
  CHECK_FALSE(parse("-np 2 --max-np 1 --reset-limit 3 train").elastic.is_on());
}

TEST_CASE("informational options need no process count or command") {
  CHECK(parse("-h").mode == Mode::kHelp);
  CHECK(parse("-v").mode == Mode::kVersion);
  CHECK(parse("-cb --verbose").mode == Mode::kCheckBuild);
}

TEST_CASE("bad usage gets an error that names the cause") {
  const auto [line, cause] = GENERATE(table<std::string, std::string>({
      {"train", "-np is required"},
      {"-np 2", "no command"},
      {"-np 2 --", "no command"},
      {"-np 2 A=1", "no command"},
      {"-np", "-np needs a value"},
      {"-np --verbose train", "-np needs a value"},
      {"-np 0 train", "-np=0 must be >= 1"},
      {"-np 65537 train", "<= 65536"},
      {"-np 99999999999999999999 train", "<= 65536"},
      {"-np two train", "whole number"},
      {"-np= train", "whole number"},
      {"-np2 train", "unknown option '-np2'"},
      {"--np 2 train", "unknown option '--np'"},
      {"-np 2 -verbose train", "unknown option '-verbose'"},
      {"-np 2 --host a:2 train", "ambiguous option '--host'"},
      {"--num 2 train", "--num-proc, --num-nccl-streams"},
      {"-np 2 --min-np 1 train", "needs at least 2 hosts"},
      {"-np 2 --min-np 3 --max-np 2 -H a:2,b:2 train", "more than --max-np 2"},
      {"-np 2 -H a:2 --host-discovery-script d train", "excludes"},
      {"-np 2 --blacklist-cooldown-range 0 9 train", "1 <= MIN <= MAX <= 3600"},
      {"-np 2 --blacklist-cooldown-range 1 3601 train", "1 <= MIN <= MAX <= 3600"},
      {"-np 2 --blacklist-cooldown-range 9 1 train", "1 <= MIN <= MAX <= 3600"},
      {"-np 2 --blacklist-cooldown-range 9 train", "two whole numbers"},
      {"-np 2 --json train", "go with --status"},
      {"-np 2 --job 7 train", "go with --status"},
      {"-np 2 --watch train", "go with --status"},
      {"--status 1234", "add --pid PID"},
      {"-np 2 --verbose=1 train", "--verbose takes no value"},
      {"-np 2 --cache-capacity -1 train", "--cache-capacity=-1 must be >= 0"},
      {"-np 2 --log-level LOUD train", "must be one of TRACE, DEBUG"},
      {"-np 2 --log-with-timestamp --log-hide-timestamp train", "excludes"},
      {"-np 2 --gloo --jsrun train", "excludes"},
      {"-np 2 --autotune --no-autotune train", "excludes"},
      {"-np 2 -H a:2 -hostfile f train", "excludes"},
      {"-np 2 --network ib0 train", "ambiguous"},
      {"-np 2 --timeline t train", "ambiguous"},
      {"-np 2 --r -1 train", "--reset-limit=-1 must be >= 0"},
      {"-np 2 -p 65536 train", "-p=65536 must be >= 1 and <= 65535"},
      {"-np 2 --cycle-time-ms -0.5 train", "--cycle-time-ms=-0.5 must be >= 0"},
      {"-np 2 --cycle-time-ms nan train", "--cycle-time-ms=nan must be >= 0"},
      {"-np 2 --cycle-time-ms 0,5 train", "a number such as 0.5"},
      {"-np 2 --autotune-gaussian-process-noise 1.1 train", "<= 1"},
      {"-np 2 --thread-affinity 1,,2 train", "--thread-affinity=1,,2 must be"},
      {"-np 2 --bind-to socket train", "one of core, numa, none"},
      {"-np 2 --hostfile= train", "-hostfile needs a value"},
      {"-np 2 --network-interfaces , train", "names no interface"},
      {"-np 2 --port-range 9-1 train", "--port-range=9-1 must be LOW-HIGH"},
      {"-np 2 --dry-run", "no command"},
  }));
  CHECK_THROWS_WITH(parse(line), Contains(cause));
}

TEST_CASE("no two options share a name") {
  std::set<std::string_view> seen;
  for (const OptionGroup& group : option_table()) {
    for (const OptionSpec& option : group.options) {
      for (const std::string_view name : option.names) CHECK(seen.insert(name).second);
    }
  }
}

TEST_CASE("the help shows every current option, within 80 columns") {
  const std::string help = help_text();
  for (const OptionGroup& group : option_table()) {
    for (const OptionSpec& option : group.options) {
      CAPTURE(option.name());
      CHECK((help.find(option.name()) != std::string::npos) == option.replaced_by.empty());
    }
  }
  std::istringstream lines(help);
  for (std::string line; std::getline(lines, line);) CHECK(line.size() <= 80);
}

}  // namespace
}  // namespace hvd::launcher
