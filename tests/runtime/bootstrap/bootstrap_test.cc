// How a process finds its job without horovodrun.
#include <catch2/catch.hpp>
#include <filesystem>

#include "common/scope_exit.h"
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/bootstrap/foreign_launch.h"
#include "runtime/bootstrap/settings.h"
#include "threaded_job.h"

namespace hvd::testing {
namespace {

using Catch::Matchers::Contains;
using Variables = Environment::Variables;

Variables srun_task(int rank, int size) {
  return {{"SLURM_JOB_ID", "7"},
          {"SLURM_STEP_ID", "0"},
          {"SLURM_PROCID", std::to_string(rank)},
          {"SLURM_STEP_NUM_TASKS", std::to_string(size)},
          {"SLURM_STEP_TASKS_PER_NODE", std::to_string(size)}};
}

Environment with(Variables base, Variables more) {
  more.merge(base);
  return Environment(more);
}

TEST_CASE("the innermost launcher says which rank this is") {
  Variables variables = srun_task(1, 2);
  CHECK(find_foreign_launch(Environment(variables))->launcher == "srun");
  variables.insert({{"MPI_LOCALNRANKS", "2"}, {"PMI_RANK", "3"}, {"PMI_SIZE", "4"}});
  CHECK(find_foreign_launch(Environment(variables))->rank == 3);
  CHECK_FALSE(find_foreign_launch(Environment(variables))->is_on_one_host);
  variables.insert({{"TORCHELASTIC_RUN_ID", "none"}, {"RANK", "7"}, {"WORLD_SIZE", "8"}});
  CHECK(find_foreign_launch(Environment(variables))->rank == 7);

  variables.insert({{"HOROVOD_RANK", "0"}, {"HOROVOD_SIZE", "1"}});
  CHECK(Bootstrap().prepare(Environment(variables), {}).size == 1);
}

TEST_CASE("a launcher that each task of srun runs gives the rank and the size") {
  const auto launch =
      find_foreign_launch(with(srun_task(1, 2), {{"RANK", "3"}, {"WORLD_SIZE", "4"}}));
  CHECK((launch->rank == 3 && launch->size == 4));
  CHECK(find_foreign_launch(with(srun_task(1, 2), {{"RANK", "0"}, {"WORLD_SIZE", "2"}}))->rank ==
        1);
}

TEST_CASE("a batch script and an interactive shell are no tasks") {
  CHECK_FALSE(find_foreign_launch(Environment({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}})));
  CHECK_FALSE(find_foreign_launch(with(srun_task(0, 4), {{"SLURM_PTY_PORT", "4000"}})));
  CHECK_FALSE(find_foreign_launch(with(srun_task(0, 4), {{"SLURM_STEP_ID", "4294967290"}})));
}

TEST_CASE("what srun sets for MPI does not make its interactive shell a rank") {
  const Variables shell{{"SLURM_PTY_PORT", "4000"}, {"PMI_RANK", "0"},    {"PMI_SIZE", "4"},
                        {"PALS_RANKID", "0"},       {"PALS_APID", "7.0"}, {"PMIX_RANK", "0"}};
  CHECK_FALSE(find_foreign_launch(with(srun_task(0, 4), shell)));
}

TEST_CASE("one of several tasks never trains alone, unless it is told to") {
  const Variables variables =
      GENERATE(Variables{{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}},
               Variables{{"RANK", "0"}, {"WORLD_SIZE", "2"}},
               with(srun_task(0, 2), {{"RANK", "1"}, {"WORLD_SIZE", "4"}}).variables(),
               with(srun_task(0, 1), {{"PMI_RANK", "1"}, {"PMI_SIZE", "4"}}).variables(),
               with(srun_task(0, 1), {{"PMIX_RANK", "1"}}).variables(),
               Variables{{"JSM_NAMESPACE_RANK", "1"}, {"JSM_NAMESPACE_SIZE", "2"}},
               Variables{{"MV2_COMM_WORLD_RANK", "1"}, {"MV2_COMM_WORLD_SIZE", "2"}},
               Variables{{"FLUX_TASK_RANK", "0"}, {"FLUX_JOB_SIZE", "2"}, {"FLUX_JOB_ID", "f1"}},
               Variables{{"PALS_RANKID", "0"}}, Variables{{"PMIX_RANK", "1"}},
               Variables{{"ALPS_APP_PE", "3"}});
  CHECK_THROWS_WITH(Bootstrap().prepare(with(variables, {{"HOME", "/dev/null"}}), {}),
                    Contains("To run alone, set HOROVOD_RANK=0"));
  CHECK(Bootstrap().prepare(with(variables, {{"HOROVOD_RANK", "0"}}), {}).size == 1);
}

TEST_CASE("half of a launcher's variables is an error, and not a job of one") {
  CHECK_THROWS_WITH(find_foreign_launch(with({{"OMPI_COMM_WORLD_SIZE", "4"}}, {})),
                    Contains("OMPI_COMM_WORLD_RANK is not set"));
  CHECK_THROWS_WITH(find_foreign_launch(Environment(srun_task(4, 4))), Contains("SLURM_PROCID"));
}

TEST_CASE("without a rendezvous address, init says what to set") {
  const Variables hydra{{"MPI_LOCALNRANKS", "2"}, {"PMI_RANK", "0"}, {"PMI_SIZE", "2"}};
  for (const Environment& environment :
       {with(srun_task(0, 2), {}), with(srun_task(0, 2), {{"HOME", "/dev/null"}}),
        with(hydra, {{"HOME", "/"}})}) {
    CHECK_THROWS_WITH(Bootstrap().prepare(environment, {}),
                      Contains("cannot find each other") && Contains("HOROVOD_RENDEZVOUS_DIR"));
  }
}

TEST_CASE("an encoded address keeps as many hosts as fit") {
  RendezvousAddress address{.host = "10.0.0.1", .port = 65535, .secret = Secret::generate()};
  for (int more = 0; more < 200; ++more) address.host += ",fd00::1234";
  const std::string text = encode_address(address);
  const auto copy = decode_address(text);
  REQUIRE(copy);
  CHECK(copy->port == 65535);
  CHECK(copy->secret.text() == address.secret.text());
  CHECK(copy->host.starts_with("10.0.0.1,"));
  CHECK(copy->host.ends_with(",fd00::1234"));
  CHECK_FALSE(decode_address(text.substr(1)));
  CHECK_FALSE(decode_address(std::string(kEncodedAddressBytes, ' ')));
}

TEST_CASE("a list renumbers its ranks, and those outside it among themselves") {
  const auto narrowed = [](int rank, const std::vector<int>& ranks) {
    Settings settings{.rank = rank, .size = 4, .log_level = LogLevel::kError};
    narrow_to_subset(settings, ranks);
    return std::tuple(settings.rank, settings.size, settings.members);
  };
  CHECK(narrowed(0, {3, 0}) == std::tuple(1, 2, std::vector{3, 0}));
  CHECK(narrowed(2, {3, 0}) == std::tuple(1, 2, std::vector{1, 2}));
  CHECK(narrowed(2, {0, 1, 2, 3}) == narrowed(2, {}));
  CHECK_THROWS_WITH(narrowed(0, {0, 4}), Contains("names 4, but the launch has only ranks 0 to 3"));
  CHECK_THROWS_WITH(narrowed(0, {-1}), Contains("names -1"));
  CHECK_THROWS_WITH(narrowed(0, {1, 1}), Contains("names 1 twice"));
}

TEST_CASE("ranks meet through a file once, and rank 0's server serves every later init") {
  const auto home = std::filesystem::temp_directory_path() / ("hvd-test-" + random_text(16));
  const ScopeExit tidy([&] { std::filesystem::remove_all(home); });
  CHECK_NOTHROW(run_ranks(3, [&](int rank) {
    Bootstrap bootstrap;
    for (int generation = 0; generation < 3; ++generation) {
      Runtime runtime(bootstrap.prepare(with(srun_task(rank, 3), {{"HOME", home}}), {}));
      bootstrap.conclude(true);
      expect(sum(runtime, rank + 1) == 6, "wrong sum");
      expect(std::filesystem::is_empty(home / ".horovod/rendezvous"), "the address file is left");
    }
  }));
}

}  // namespace
}  // namespace hvd::testing
