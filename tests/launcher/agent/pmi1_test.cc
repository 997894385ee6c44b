#include <catch2/catch.hpp>

#include "common/error.h"
#include "launcher/agent/pmi1_server.h"

namespace hvd::launcher {
namespace {

std::string get(Pmi1Server& server, const std::string& key) {
  return server.handle(0, "cmd=get kvsname=any key=" + key).answer;
}

TEST_CASE("MPICH is told the placement as runs of equal hosts, unless that is too long") {
  Pmi1Server server({"name", {{"a", 4}, {"b", 4}, {"c", 1}, {"d", 4}}});
  CHECK_THAT(get(server, "PMI_process_mapping"),
             Catch::EndsWith(" value=(vector,(0,2,4),(2,1,1),(3,1,4))\n"));

  MpiWorld ragged{"name"};
  for (int host = 0; host < 200; ++host) ragged.hosts.push_back({"a", 1 + host % 2});
  Pmi1Server other(ragged);
  CHECK_THAT(get(other, "PMI_process_mapping"), Catch::Contains("rc=-1"));
}

TEST_CASE("what is put on one host reaches another with the new entries") {
  const MpiWorld world{"name", {{"a", 1}, {"b", 1}}};
  Pmi1Server first(world);
  Pmi1Server second(world);
  first.handle(0, "cmd=put kvsname=any key=address value=old");
  first.handle(0, "cmd=put kvsname=any key=address value=port=7#");
  CHECK_THAT(get(second, "address"), Catch::Contains("rc=-1"));
  second.learn(first.take_new_entries());
  CHECK_THAT(get(second, "address"), Catch::EndsWith(" value=port=7#\n"));
  CHECK(first.take_new_entries().empty());
}

TEST_CASE("a request beyond those of start-up is refused, and the error names it") {
  Pmi1Server server({"name", {{"a", 1}}});
  CHECK_THROWS_WITH(server.handle(0, "mcmd=spawn"), Catch::Contains("start processes"));
  CHECK_THROWS_AS(server.handle(0, ""), Error);
  CHECK_THAT(server.handle(0, "cmd=lookup_name service=x").answer,
             Catch::StartsWith("cmd=lookup_result rc=1"));
  CHECK_THAT(server.handle(0, "cmd=init pmi_version=2").answer, Catch::EndsWith("rc=-1\n"));
}

}  // namespace
}  // namespace hvd::launcher
