// Sets of ranks that work side by side, and come and go.
#include <catch2/catch.hpp>
#include <latch>

#include "threaded_job.h"

namespace hvd::testing {
namespace {

std::int32_t sum_in(Runtime& runtime, int set, std::int32_t value) {
  return Exchange(runtime, Collective::kAllreduce, "", {value})
      .in(*runtime.process_sets().find(set)->engine)
      .result()
      .front();
}

TEST_CASE("a set goes on while the other ranks wait, and after they have left") {
  std::latch others_have_left(2);
  CHECK_NOTHROW(run_job(4, any_backend(), [&](Runtime& runtime, int rank) {
    const int even = runtime.process_sets().add({2, 0});
    const int odd = runtime.process_sets().add({1, 3});
    if (rank % 2 == 0) {
      expect(sum_in(runtime, even, rank) == 2, "the even ranks' sum");
      runtime.shut_down();
      others_have_left.count_down();
      return;
    }
    others_have_left.wait();
    expect_error([&] { sum(runtime, 1); }, ErrorKind::kShutDown, "has been shut down");
    for (int step = 0; step < 20; ++step)
      expect(sum_in(runtime, odd, rank) == 4, "the odd ranks' sum");
  }));
}

TEST_CASE("a removal finishes what all members had started, fails the rest, and frees the id") {
  CHECK_NOTHROW(run_job(3, any_backend(), [](Runtime& runtime, int rank) {
    for (int cycle = 0; cycle < 5; ++cycle) {
      const int id = runtime.process_sets().add({0, 2});
      expect(id == 1, "the id is not used again");
      const auto engine = runtime.process_sets().find(id)->engine;
      Exchange matched(runtime, Collective::kAllreduce, "both", Values(100000, 1));
      Exchange lonely(runtime, Collective::kAllreduce, "only here", {1});
      if (rank != 1) matched.in(*engine).start();
      if (rank == 0) lonely.in(*engine).start();
      runtime.process_sets().remove(id);
      if (rank != 1) expect(matched.result() == Values(100000, 2), "wrong sum");
      if (rank == 0)
        expect_error([&] { lonely.result(); }, ErrorKind::kMismatch, "has been removed");
      expect_error([&] { runtime.process_sets().find(id); }, ErrorKind::kInvalidArgument,
                   "does not exist");
    }
  }));
}

TEST_CASE("a bad change is refused on every rank, even if only one asked for it") {
  CHECK_NOTHROW(run_job(3, {}, [](Runtime& runtime, int rank) {
    const auto refuses = [&](const std::vector<int>& ranks, std::string_view words) {
      expect_error([&] { runtime.process_sets().add(ranks); }, ErrorKind::kInvalidArgument, words);
    };
    refuses({0, rank == 1 ? 9 : 1}, "adding [0, 1] on ranks 0, 2; adding [0, 9] on rank 1");
    refuses({0, 3}, "ranks 0 to 2");
    refuses({}, "ranks 0 to 2");
    refuses({1, 1}, "rank 1 twice");
    refuses({2, 1, 0}, "is a duplicate of set 0");
    expect(runtime.process_sets().add({1}) == 1 && sum(runtime, 1) == 3, "the job is out of step");
  }));
}

TEST_CASE("members make overlapping sets after another rank has left") {
  std::latch has_left(1);
  CHECK_NOTHROW(run_job(4, any_backend(), [&](Runtime& runtime, int rank) {
    ProcessSets& sets = runtime.process_sets();
    const int by_all = sets.add({0, 1});
    if (rank == 3) {
      expect_error([&] { sets.add_among_members({0, 1}); }, ErrorKind::kInvalidArgument,
                   "not a member");
      runtime.shut_down();
      return has_left.count_down();
    }
    has_left.wait();
    for (const std::vector<int>& pair : {std::vector{1, 0}, {1, 2}, {0, 2}}) {
      if (std::ranges::count(pair, rank) == 0) continue;
      const int id = sets.add_among_members(pair);
      expect(id != by_all && sets.add_among_members(pair) == id, "its id");
      expect(sum_in(runtime, id, rank) == pair[0] + pair[1], "the pair's sum");
    }
    expect(sum_in(runtime, sets.add_among_members({0, 1, 2}), 1) == 3, "the sum of three");
  }));
}

TEST_CASE("a member that leaves instead of making its set keeps nobody waiting") {
  CHECK_NOTHROW(run_job(3, {}, [](Runtime& runtime, int rank) {
    if (rank == 0) return;
    // Rank 2 leaves second, with the same progress as rank 0.
    expect_error([&] { sum(runtime, 1); }, ErrorKind::kShutDown, "rank 0");
    if (rank == 2) return;
    expect_error([&] { runtime.process_sets().add_among_members({1, 2}); }, ErrorKind::kShutDown,
                 "rank 2");
  }));
}

TEST_CASE("a rank learns who is missing from its operation, and can fail the job for it") {
  std::latch has_started(1);
  std::latch has_failed(1);
  CHECK_NOTHROW(run_job(4, any_backend(), [&](Runtime& runtime, int rank) {
    // A small one sends its data along when it starts, so a late rank might still finish it.
    Exchange exchange(runtime, Collective::kAllreduce, "late", Values(100000, 1));
    if (rank == 0 || rank == 2) exchange.start();
    if (rank == 2) has_started.count_down();
    if (rank == 0) {
      has_started.wait();
      expect(runtime.process_sets().find_missing(runtime.engine(), exchange.operation()) ==
                 std::vector{1, 3},
             "who is missing");
      runtime.abort("gave up");
      has_failed.count_down();
    }
    has_failed.wait();
    expect_error([&] { exchange.result(); }, ErrorKind::kJobFailed, "gave up");
  }));
}

TEST_CASE("a rank that leaves instead of adding a set keeps nobody waiting") {
  CHECK_NOTHROW(run_job(3, any_backend(), [](Runtime& runtime, int rank) {
    if (rank == 2) return;
    expect_error([&] { runtime.process_sets().add({1, 2}); }, ErrorKind::kShutDown,
                 "has been shut down");
  }));
}

}  // namespace
}  // namespace hvd::testing
