// Tests how a group agrees on its backend, and how its ranks get the shared memory segment.
#include <sched.h>
#include <sys/resource.h>

#include <catch2/catch.hpp>
#include <thread>

#include "backends/choose.h"
#include "backends/shm/attach.h"
#include "backends/shm/file_server.h"
#include "common/scope_exit.h"
#include "common/thread.h"
#include "team.h"

namespace hvd::testing {
namespace {

using Catch::Matchers::Contains;

std::int32_t sum_over(Backend& backend, std::int32_t value) {
  auto* bytes = reinterpret_cast<std::byte*>(&value);
  backend.allreduce({bytes, sizeof(value)}, {bytes, sizeof(value)}, {DataType::kInt32});
  return value;
}

// Checks that all ranks get a working backend called `name`. Returns the reason for refusing shared
// memory, which must be the same on all ranks.
std::string choose(JoinedRanks& ranks, int size, bool allow_shared_memory, std::string_view name) {
  std::vector<BackendChoice> choices(size);
  run_ranks(size, [&](int rank) {
    choices[rank] = choose_backend(ranks.world(rank), allow_shared_memory, concatenate, nullptr);
    expect(sum_over(*choices[rank].backend, 1 << rank) == (1 << size) - 1, "wrong sum");
  });
  for (const BackendChoice& choice : choices) {
    CHECK(choice.backend->traits().name == name);
    CHECK(choice.refusal == choices[0].refusal);
  }
  return choices[0].refusal;
}

TEST_CASE("ranks of one host share a memfd") {
  const int size = GENERATE(1, 2, 7);
  JoinedRanks ranks(size);
  CHECK(choose(ranks, size, true, "shared memory").empty());
}

TEST_CASE("with shared memory turned off, ranks use TCP") {
  const int size = GENERATE(1, 3);
  JoinedRanks ranks(size);
  CHECK_THAT(choose(ranks, size, false, "TCP"), Contains("HOROVOD_SHM"));
}

TEST_CASE("ranks of several hosts use shared memory within each") {
  JoinedRanks ranks({"a", "b", "a", "c", "b"});
  CHECK(choose(ranks, 5, true, "shared memory and TCP").empty());
}

TEST_CASE("ranks that each have a host use TCP") {
  JoinedRanks ranks({"a", "b", "c"});
  CHECK_THAT(choose(ranks, 3, true, "TCP"), Contains("no two ranks share a host"));
}

TEST_CASE("when the segment cannot be created, all ranks use TCP and know why") {
  JoinedRanks ranks({"localhost", "localhost", GENERATE("localhost", "other")});
  rlimit usual{};
  REQUIRE(::getrlimit(RLIMIT_FSIZE, &usual) == 0);
  const rlimit tight{.rlim_cur = 1 << 20, .rlim_max = usual.rlim_max};
  REQUIRE(::setrlimit(RLIMIT_FSIZE, &tight) == 0);
  const ScopeExit restore([&] { ::setrlimit(RLIMIT_FSIZE, &usual); });
  CHECK_THAT(choose(ranks, 3, true, "TCP"), Contains("has no access") && Contains("ulimit"));
}

TEST_CASE("a rank that cannot reach the segment votes against it") {
  JoinedRanks ranks(2);
  // A rank in another network namespace would find that nobody listens on the socket's name.
  Session& owner = *ranks.world(0).session;
  owner.put("world/shm/socket", "hvd-" + random_text(32));
  std::vector<std::string> refusals(2);
  run_ranks(2, [&](int rank) {
    refusals[rank] =
        rank == 0 ? owner.vote("world/shm/attached", 2, "", nullptr)
                  : attach_shared_memory(ranks.world(1), Segment::Shape::smallest(2), {}).refusal;
  });
  CHECK_THAT(refusals[0], Contains("rank 1 on localhost has no access"));
  CHECK(refusals[1] == refusals[0]);
}

TEST_CASE("groups within a job choose concurrently, each by the hosts of its own members") {
  JoinedRanks ranks({"a", "b", "a", "c"});
  CHECK_NOTHROW(run_ranks(4, [&](int rank) {
    const bool is_even = rank % 2 == 0;
    Group group = ranks.world(rank);
    group.name = is_even ? "even" : "odd";
    group.members = {rank % 2, rank % 2 + 2};
    group.rank = rank / 2;
    const auto backend = choose_backend(group, true, concatenate, nullptr).backend;
    expect(backend->traits().name == (is_even ? "shared memory" : "TCP"), "wrong backend");
    expect(sum_over(*backend, rank) == (is_even ? 2 : 4), "wrong sum");
  }));
}

TEST_CASE("the caller's check or a failure of the job ends the wait for an absent member") {
  const bool allow_shared_memory = GENERATE(true, false);
  const int present = GENERATE(0, 1);
  JoinedRanks ranks(2);
  const auto choose_alone = [&](const InterruptCheck& check) {
    return error_of(
        [&] { choose_backend(ranks.world(present), allow_shared_memory, concatenate, check); });
  };
  SECTION("the check") {
    const Error error = choose_alone([] { throw Error(ErrorKind::kInterrupted, "Ctrl-C"); });
    CHECK(error.kind() == ErrorKind::kInterrupted);
  }
  SECTION("a failure") {
    const Error error = choose_alone([&] { ranks.job().rank_exited(1 - present, "was killed"); });
    CHECK(error.kind() == ErrorKind::kJobFailed);
    CHECK_THAT(error.what(), Contains("was killed"));
  }
}

TEST_CASE("a thread that asks to run promptly keeps the policy and priority that it was given") {
  constexpr int kNice = 19;
  const int policy = GENERATE(SCHED_OTHER, SCHED_BATCH);
  std::pair<int, int> afterwards;
  std::thread([&] {
    const sched_param no_priority{};
    ::sched_setscheduler(0, policy, &no_priority);
    ::setpriority(PRIO_PROCESS, 0, kNice);
    ask_to_run_promptly();
    afterwards = {::sched_getscheduler(0), ::getpriority(PRIO_PROCESS, 0)};
  }).join();
  CHECK(afterwards == std::pair(policy, kNice));
}

TEST_CASE("the solo backend needs no job") { CHECK(sum_over(*make_solo_backend(), 41) == 41); }

TEST_CASE("a file is handed only to those who know the secret") {
  const Segment::Shape shape = Segment::Shape::smallest(2);
  Descriptor file = Segment::create_file(shape);
  const Segment original(file, shape);
  const Secret secret = Secret::generate();
  const FileServer file_server(std::move(file), secret, Log());
  const WaitLimit wait_limit{Deadline::after(std::chrono::seconds(30))};

  CHECK_THROWS_WITH(fetch_file(file_server.socket_name(), Secret::generate(), wait_limit),
                    Contains("refused our secret"));

  const Segment copy(fetch_file(file_server.socket_name(), secret, wait_limit), shape);
  original.add_cpus({0, 70});
  copy.add_cpus({70, 8191});
  CHECK(original.count_cpus() == 3);
}

TEST_CASE("a background thread has a spare core only with two cores per rank") {
  const auto segment = std::make_shared<Segment>(Segment::Shape::smallest(2));
  CHECK_FALSE(ShmBackend(segment, 0, 3).traits().has_spare_core);
  CHECK(ShmBackend(segment, 0, 4).traits().has_spare_core);
}

}  // namespace
}  // namespace hvd::testing
