#include <catch2/catch.hpp>

#include "launcher/plan/hosts.h"
#include "launcher/plan/layout.h"
#include "launcher/plan/program.h"

namespace hvd::launcher {
namespace {

using Catch::Contains;
using Variables = Environment::Variables;

// The variables of the last rank of three on one host.
Environment environment_with(Options options, Variables inherited, int cores = 8) {
  options.process_count = 3;
  const HostLayout host = place_ranks({}, 3).front();
  const Program program = plan_program(options, Environment(std::move(inherited)), "/",
                                       {"127.0.0.1", 4000, "lo", "secret"});
  return rank_environment(program, host, host.ranks.back(), cores);
}

TEST_CASE("a host list may have blanks, bare names, IPv6 and repeated names") {
  CHECK(parse_host_list(" a:2 , b-1.lan,[::1]:3,,a:1,[fd00::2],") ==
        std::vector<Host>{{"a", 3}, {"b-1.lan", 1}, {"::1", 3}, {"fd00::2", 1}});
}

TEST_CASE("a host list may have users and ranges") {
  CHECK(parse_host_list("me@n[08-10,3]:2,me@corp@[::1],fd00::1") ==
        std::vector<Host>{{"n08", 2, "me"},
                          {"n09", 2, "me"},
                          {"n10", 2, "me"},
                          {"n3", 2, "me"},
                          {"::1", 1, "me@corp"},
                          {"fd00::1", 1}});
  CHECK(parse_host_list("r[1-2]n[9-10].x") ==
        std::vector<Host>{{"r1n9.x"}, {"r1n10.x"}, {"r2n9.x"}, {"r2n10.x"}});
}

TEST_CASE("no host or user can act as an option or as shell text") {
  const std::string name = GENERATE("-oProxyCommand=x", "-l", "a;b", "$(a)", "`a`", "a'b", "a\"b",
                                    "a\nb", "a|b", "a*", "~a", "a\\b", "[::1%$x]", "[::1;a]");
  CHECK_THROWS_WITH(parse_host_list(name + ":1"), Contains("Invalid host input"));
  CHECK_THROWS_WITH(parse_host_list(name + "@host"), Contains("Invalid host input"));
  CHECK_THROWS_WITH(parse_host_list("user@" + name), Contains("Invalid host input"));
}

TEST_CASE("ranges stop at their limit") {
  CHECK(parse_host_list("n[1-65536]").size() == 65536);
  const std::string list =
      GENERATE("n[0-65536]", "n[1-999999999999999999]", "n[1-300]m[1-300]", "n[1-65536],m");
  CHECK_THROWS_WITH(parse_host_list(list), Contains("limit of 65536"));
}

TEST_CASE("a malformed host list is refused") {
  const std::string list = GENERATE("", ",", "a:", ":2", "a:x", "a:0", "a:-1", "a:2:3", "a b:1",
                                    "::1:2", "[]:1", "-o:1", "a:65537", "a:65536,a:1", "n[1-",
                                    "n[]", "n[2-1]", "n[a-b]", "n1]", "[a:b]", "@a", "u@a,v@a");
  CHECK_THROWS_WITH(parse_host_list(list), Contains("Invalid host input"));
}

TEST_CASE("hosts fill in order, and cross ranks count those with the same local rank") {
  CHECK(place_ranks(parse_host_list("a:1,b:3,c:2"), 6) ==
        Layout{{"a", {{0, 0, 0, 3}}},
               {"b", {{1, 0, 1, 3}, {2, 1, 0, 2}, {3, 2, 0, 1}}},
               {"c", {{4, 0, 2, 3}, {5, 1, 1, 2}}}});
}

TEST_CASE("spare slots and hosts stay unused") {
  CHECK(place_ranks(parse_host_list("a:4,b:4"), 2) == Layout{{"a", {{0, 0, 0, 1}, {1, 1, 0, 1}}}});
}

TEST_CASE("too few slots is an error with both counts") {
  CHECK_THROWS_WITH(place_ranks(parse_host_list("a:1,b:2"), 5),
                    Contains("more processes (5)") && Contains("(3)"));
}

TEST_CASE("stale job variables are replaced, but the user's NCCL interface is kept") {
  const Environment environment = environment_with(
      {}, {{"HOROVOD_RANK", "9"}, {"HOROVOD_SECRET", "old"}, {"NCCL_SOCKET_IFNAME", "ib0"}});
  CHECK(environment.text("HOROVOD_RANK") == "2");
  CHECK(environment.text("HOROVOD_SECRET") == "secret");
  CHECK(environment.text("NCCL_SOCKET_IFNAME") == "ib0");
}

TEST_CASE("an option beats the environment, and an assignment beats everything") {
  const Options options{.exported = {{"A", "option"}, {"B", "option"}},
                        .assigned = {{"B", "assigned"}, {"HOROVOD_LOCAL_RANK", "7"}}};
  const Environment environment = environment_with(options, {{"A", "old"}, {"B", "old"}});
  CHECK(environment.text("A") == "option");
  CHECK(environment.text("B") == "assigned");
  CHECK(environment.text("HOROVOD_LOCAL_RANK") == "7");
}

TEST_CASE("Apptainer is told to pass on the job's variables, but none that a shell would change") {
  const auto for_command = [](const std::string& command) {
    Environment environment = environment_with({}, {{"HOROVOD_NOTE", "$(id)"}, {"TOKEN", "1"}});
    add_container_variables(environment, {.command = {command, "exec"}});
    return environment;
  };
  const Environment environment = for_command("/usr/bin/apptainer");
  CHECK(environment.text("APPTAINERENV_HOROVOD_RANK") == "2");
  CHECK_FALSE(environment.text("APPTAINERENV_HOROVOD_NOTE"));
  CHECK_FALSE(environment.text("APPTAINERENV_TOKEN"));
  CHECK(for_command("singularity").text("SINGULARITYENV_HOROVOD_SIZE") == "3");
  CHECK_FALSE(for_command("python").text("APPTAINERENV_HOROVOD_RANK"));
  CHECK(for_command("python").text("APPTAINERENV_HOROVOD_SIZE") == "3");
}

TEST_CASE("the ranks of a host share its cores, unless the user chose a thread count") {
  CHECK(environment_with({}, {}, 32).text("OMP_NUM_THREADS") == "10");
  CHECK(environment_with({}, {}, 2).text("OMP_NUM_THREADS") == "1");
  CHECK(environment_with({}, {{"OMP_NUM_THREADS", "4,2"}}).text("OMP_NUM_THREADS") == "4,2");
}

TEST_CASE("the thread count that PBS sets is cut to a rank's share of the cores") {
  const auto threads = [](const std::string& set, const std::string& by_pbs) {
    return environment_with({}, {{"PBS_JOBID", "1"}, {"NCPUS", by_pbs}, {"OMP_NUM_THREADS", set}},
                            32)
        .text("OMP_NUM_THREADS");
  };
  CHECK(threads("32", "32") == "10");
  CHECK(threads("4", "4") == "4");
  CHECK(threads("16", "32") == "16");
}

}  // namespace
}  // namespace hvd::launcher
