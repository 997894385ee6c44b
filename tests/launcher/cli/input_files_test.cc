#include <fmt/core.h>

#include <catch2/catch.hpp>

#include "launcher/plan/hostfile.h"
#include "parsing.h"

namespace hvd::launcher {
namespace {

using Catch::Contains;

Options with_hostfile(const std::string& text) {
  return parse("-np 1 -hostfile hosts train", {}, {{"hosts", text}});
}

Options with_yaml(const std::string& text, const std::string& flags = "") {
  return parse("-np 1 --config-file job.yaml " + flags + " train", {}, {{"job.yaml", text}});
}

std::string repeated(const std::string& text, int count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

TEST_CASE(
    "hostfiles and the output of discovery scripts are read as people and programs write them") {
  const std::string text =
      GENERATE("a slots=2\nb slots=1\n", "\xef\xbb\xbf# hosts\r\n\r\na\tslots=2 # big\r\nb",
               "a:2\nb\nn[1-3]:0\n", "a:2\rb:1\r", "a slots = 2 max_slots=8\n  b  \n",
               "a max-slots=2\nb", "a 2\nb 1", "a:2, b", "head slots=0\na SLOTS=2\nb",
               "a\xc2\xa0slots=2\nb", "a:2 max_slots=4\nb");
  const Options options = with_hostfile(text);
  CHECK(options.hosts == Hosts{{"a", 2}, {"b", 1}});
  CHECK(options.warnings.empty());
  CHECK(parse_discovered_hosts(text, 1).hosts == options.hosts);
}

TEST_CASE("a repeated host adds up in a hostfile, and counts once in a discovery script") {
  CHECK(with_hostfile("a\nb\na\n").hosts == Hosts{{"a", 2}, {"b", 1}});
  CHECK(parse_discovered_hosts("b:2\r\n\n a \nb:1\nc:0\n[::1]\nn[1-2]:3 # gpu\n2:2\n", 4).hosts ==
        Hosts{{"b", 2}, {"a", 4}, {"::1", 4}, {"n1", 3}, {"n2", 3}, {"2", 2}});
}

TEST_CASE("a discovery script may list nothing, but no rubbish") {
  CHECK(parse_discovered_hosts("", 1).hosts.empty());
  const std::string rubbish = GENERATE("error: no route", "<html>", "a:x", "-oProxy:1", "a:-1");
  CHECK_THROWS_WITH(parse_discovered_hosts("a:2\n" + rubbish, 1), Contains("its output:2: "));
}

TEST_CASE("a file in another encoding than UTF-8 is refused, with the line that shows it") {
  CHECK(with_hostfile("a # gr\xc3\xb6\xc3\x9fter \xf0\x9f\x96\xa5").hosts == Hosts{{"a", 1}});
  CHECK_THROWS_WITH(with_hostfile("a\nb # gr\xf6\xdfter\n"),
                    Contains("is not UTF-8 text (line 2); save it as UTF-8"));
  const std::string other =
      GENERATE(std::string("\xff\xfen\0\n\0", 6), std::string("\xfe\xff\0n", 4),
               std::string("n\0\n\0", 4), std::string("n # \xc3"));
  CHECK_THROWS_WITH(with_hostfile(other), Contains("is not UTF-8 text (line 1)"));
}

TEST_CASE("a hostfile may have users, ranges and IPv6 addresses") {
  CHECK(
      with_hostfile("me@n[01-02] slots=4\n[fd00::1]:2\nfd00::1:2 slots=3\nc username=you").hosts ==
      Hosts{{"n01", 4, "me"}, {"n02", 4, "me"}, {"fd00::1", 2}, {"fd00::1:2", 3}, {"c", 1, "you"}});
}

TEST_CASE("a bad line of a hostfile is named") {
  const auto [line, cause] = GENERATE(table<std::string, std::string>({
      {"b slots=x", "not 'x'"},
      {"b slots=", "not ''"},
      {"b slots=1 slots=2", "twice"},
      {"b:1 slots=2", "two different counts"},
      {"b slots=4 max_slots=2", "more than max_slots=2"},
      {"b c", "unexpected 'c'"},
      {"b,4", "'4' is no host"},
      {"slots=2", "Invalid host input"},
      {"fd00::1:2", "in brackets"},
      {"b user=-x", "a user name"},
      {"b\x1b[0m", "'b\\x1b[0m'"},
  }));
  CHECK_THROWS_WITH(with_hostfile("# hosts\r\na\r\n" + line),
                    Contains("hosts:3: ") && Contains(cause));
}

TEST_CASE("a hostfile's unknown field gets one warning") {
  const Options options = with_hostfile("a port=22\nb port=22");
  REQUIRE(options.warnings.size() == 1);
  CHECK_THAT(options.warnings[0], Contains("hosts:1: ignoring the field 'port'"));
}

TEST_CASE("a hostfile that is empty, binary or endless is refused") {
  CHECK_THROWS_WITH(with_hostfile("# nothing\n"), Contains("names no host"));
  CHECK_THROWS_WITH(with_hostfile(std::string("a\0b", 3)), Contains("is not UTF-8 text"));
  CHECK_THROWS_WITH(with_hostfile(repeated("n[1-65536]\n", 100)), Contains("hosts:17: "));
  CHECK_THROWS_WITH(with_hostfile(repeated("a,", 3 << 20)), Contains("limit of 4 MiB"));
  const std::string drained = repeated("n[1-65536]:0\n", 300'000);
  CHECK_THROWS_WITH(parse_discovered_hosts(drained, 1), Contains("its output:17: "));
}

TEST_CASE("every key of a config file sets its variable") {
  const Options options = with_yaml(R"(
controller: MPI
params: {fusion_threshold_mb: 32, cycle_time_ms: 2.5, cache_capacity: 2_048,
         hierarchical_allreduce: true, hierarchical_allgather: No, torus_allreduce: off}
autotune: {enabled: True, log_file: 'a b.csv', warmup_samples: 5, steps_per_sample: 20.0,
           bayes_opt_max_samples: 50, gaussian_process_noise: 0.9}
timeline: {filename: t.json, mark_cycles: yes}
stall_check: {enabled: false, warning_time_seconds: 120, shutdown_time_seconds: 240}
library_options: {mpi_threads_disable: true, num_nccl_streams: 2, thread_affinity: [1, 3],
                  gloo_timeout_seconds: 60, port_range: 5000-5099}
logging: {level: info, with_timestamp: false}
)");
  CHECK(options.controller == Controller::kMpi);
  CHECK(options.exported == Variables{{"HOROVOD_FUSION_THRESHOLD", "33554432"},
                                      {"HOROVOD_CYCLE_TIME", "2.5"},
                                      {"HOROVOD_CACHE_CAPACITY", "2048"},
                                      {"HOROVOD_HIERARCHICAL_ALLREDUCE", "1"},
                                      {"HOROVOD_HIERARCHICAL_ALLGATHER", "0"},
                                      {"HOROVOD_TORUS_ALLREDUCE", "0"},
                                      {"HOROVOD_AUTOTUNE", "1"},
                                      {"HOROVOD_AUTOTUNE_LOG", "a b.csv"},
                                      {"HOROVOD_AUTOTUNE_WARMUP_SAMPLES", "5"},
                                      {"HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE", "20"},
                                      {"HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES", "50"},
                                      {"HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE", "0.9"},
                                      {"HOROVOD_TIMELINE", "t.json"},
                                      {"HOROVOD_TIMELINE_MARK_CYCLES", "1"},
                                      {"HOROVOD_STALL_CHECK_DISABLE", "1"},
                                      {"HOROVOD_STALL_CHECK_TIME_SECONDS", "120"},
                                      {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "240"},
                                      {"HOROVOD_MPI_THREADS_DISABLE", "1"},
                                      {"HOROVOD_NUM_NCCL_STREAMS", "2"},
                                      {"HOROVOD_THREAD_AFFINITY", "1,3"},
                                      {"HOROVOD_GLOO_TIMEOUT_SECONDS", "60"},
                                      {"HOROVOD_PORT_RANGE", "5000-5099"},
                                      {"HOROVOD_LOG_LEVEL", "INFO"},
                                      {"HOROVOD_LOG_HIDE_TIME", "1"}});
}

TEST_CASE("the command line beats the config file") {
  const Options options =
      with_yaml("controller: mpi\nparams: {cache_capacity: 1}\nautotune: {enabled: true}",
                "--gloo --cache-capacity 2 --no-autotune");
  CHECK(options.controller == Controller::kGloo);
  CHECK(options.exported == Variables{{"HOROVOD_CACHE_CAPACITY", "2"}});
}

TEST_CASE("a section without `enabled` leaves autotuning off and the stall check on") {
  CHECK(with_yaml("autotune: {warmup_samples: 1}\nstall_check: {}").exported ==
        Variables{{"HOROVOD_STALL_CHECK_DISABLE", "0"}});
}

TEST_CASE("empty files, sections and keys set nothing") {
  const std::string text =
      GENERATE("", "---\n# none\n...\n", "params:\n", "timeline:\n  filename: ~");
  CHECK(with_yaml(text).exported.empty());
}

TEST_CASE("aliases and merge keys work") {
  CHECK(
      with_yaml("x: &x {cache_capacity: 1, cycle_time_ms: 2}\nparams: {cache_capacity: 3, <<: *x}")
          .exported == Variables{{"HOROVOD_CACHE_CAPACITY", "3"}, {"HOROVOD_CYCLE_TIME", "2"}});
}

TEST_CASE("an unknown key gets one warning with the nearest valid one") {
  const auto [text, nearest] = GENERATE(table<std::string, std::string>({
      {"logging: {hide_timestamp: true}", "logging.with_timestamp"},
      {"params: {fusion-threshold: 1}", "params.fusion_threshold_mb"},
      {"param: {cache_capacity: 1, cycle_time_ms: 1}", "params"},
      {"gloo_timeout_seconds: 1", "library_options.gloo_timeout_seconds"},
      {"stall_check: {enable: 1}", "stall_check.enabled"},
  }));
  const Options options = with_yaml("\n" + text);
  REQUIRE(options.warnings.size() == 1);
  CHECK_THAT(options.warnings[0],
             Catch::StartsWith("job.yaml:2: ") && Catch::EndsWith(" " + nearest));
}

TEST_CASE("a bad config file is refused with its line") {
  const auto [text, cause] = GENERATE(table<std::string, std::string>({
      {"params: {cache_capacity: -1}", "params.cache_capacity=-1 must be >= 0"},
      {"params: {cache_capacity: 1.5}", "a whole number"},
      {"params: {cache_capacity: [1]}", "must be a single value"},
      {"params: 3", "params must hold"},
      {"controller: jsrun", "must be gloo or mpi"},
      {"autotune: {enabled: maybe}", "must be true or false"},
      {"\tparams: a: b", "YAML forbids tabs"},
      {"params: a: b", "at 'params: a: b'"},
      {"- a", "expected 'key: value'"},
      {"params: *nothing", "anchor"},
      {"a: " + repeated("[", 1000) + repeated("]", 1000), "limit of 32 levels"},
      {"a: [&x 1" + repeated(", *x", 1001) + "]", "limit of 1000 aliases"},
      {"{params: {cache_capacity: 1}, params: {}}", "'params' is on line 2 too"},
      {"params: {cache_capacity: 1, cache_capacity: 2}", "'cache_capacity' is on line 2 too"},
      {"a: [&x " + repeated("x", 200'000) + repeated(", *x", 999) + "]", "limit of 1024 KiB"},
      {"{? " + repeated("x", 200'000) + " : {a, b, c, d, e, f}}", "limit of 1024 KiB"},
      {"a: [" + repeated("1,", 100'000) + "]", "limit of 10000 values"},
      {"params: &x {<<: *x}", "limit of 32 levels"},
  }));
  CHECK_THROWS_WITH(with_yaml("\n" + text), Contains("job.yaml:2: ") && Contains(cause));
}

TEST_CASE("aliases that stand for billions of keys are refused") {
  std::string text = "list:\n- &m0 {a: 1}\n";
  for (int level = 1; level <= 30; ++level) {
    text += fmt::format("- &m{0} {{<<: [*m{1}, *m{1}]}}\n", level, level - 1);
  }
  CHECK_THROWS_WITH(with_yaml(text + "params: *m30"), Contains("limit of 10000 values"));
}

TEST_CASE("a config file is one document") {
  const std::string text = GENERATE("params:\n---\nlogging:\n", ",");
  CHECK_THROWS_WITH(with_yaml(text), Contains("document"));
}

}  // namespace
}  // namespace hvd::launcher
