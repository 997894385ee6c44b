#include "launcher/cli/command_line.h"

#include <catch2/catch.hpp>
#include <set>
#include <sstream>

#include "launcher/cli/help.h"
#include "launcher/cli/option_table.h"

namespace hvd::launcher {
namespace {

using Catch::Contains;
using Words = std::vector<std::string>;

Options parse(const std::string& line) {
  Words words;
  std::istringstream stream(line);
  for (std::string word; stream >> word;) words.push_back(word);
  return parse_command_line(words);
}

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

TEST_CASE("a deprecated option works, and names its successor") {
  const Options options = parse("-np 1 --no-log-hide-timestamp train");
  CHECK(options.exported.at("HOROVOD_LOG_HIDE_TIME") == "0");
  REQUIRE(options.warnings.size() == 1);
  CHECK_THAT(options.warnings[0], Contains("--log-with-timestamp"));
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
      {"-np 2 --min-np 1 train", "does not support Horovod's --min-np"},
      {"-np 2 --verbose=1 train", "--verbose takes no value"},
      {"-np 2 --cache-capacity -1 train", "--cache-capacity=-1 must be >= 0"},
      {"-np 2 --log-level LOUD train", "must be one of TRACE, DEBUG"},
      {"-np 2 --log-with-timestamp --log-hide-timestamp train", "excludes"},
  }));
  CHECK_THROWS_WITH(parse(line), Contains(cause));
}

TEST_CASE("no two options share a name") {
  std::set<std::string_view> seen(unsupported_options().begin(), unsupported_options().end());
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
