// Tests which thread makes progress on operations, and how waits end.
#include <catch2/catch.hpp>
#include <latch>
#include <thread>

#include "threaded_job.h"

namespace hvd::testing {
namespace {

using namespace std::chrono_literals;

TEST_CASE("an operation makes progress while its rank does not call the library") {
  std::latch peer_has_result(1);
  CHECK_NOTHROW(run_job(2, any_backend(), [&](Runtime& runtime, int rank) {
    Exchange exchange(runtime, Collective::kAllreduce, "x", Values(100000, 1));
    exchange.start();
    if (rank == 0) peer_has_result.wait();
    expect(exchange.result() == Values(100000, 2), "wrong sum");
    if (rank == 1) peer_has_result.count_down();
  }));
}

TEST_CASE("a rank that sleeps on unmatched work wakes when a peer matches it") {
  CHECK_NOTHROW(run_job(3, any_backend(), [](Runtime& runtime, int rank) {
    Exchange late(runtime, Collective::kAllreduce, "late", {1});
    if (rank != 2) late.start();
    expect(sum(runtime, 1) == 3, "wrong sum");
    if (rank == 2) std::this_thread::sleep_for(20ms);
    expect(late.result() == Values{3}, "wrong sum");
  }));
}

TEST_CASE("a wait that times out leaves the operation running") {
  std::latch has_timed_out(1);
  std::latch peer_has_result(1);
  CHECK_NOTHROW(run_job(2, any_backend(), [&](Runtime& runtime, int rank) {
    Exchange exchange(runtime, Collective::kAllgather, "x", {rank});
    if (rank == 0) {
      exchange.operation().is_blocking = true;
      expect(!exchange.start().wait(Deadline::after(2ms)) && !exchange.poll(), "finished alone");
      has_timed_out.count_down();
      peer_has_result.wait();
      while (!exchange.poll()) std::this_thread::yield();
    }
    has_timed_out.wait();
    expect(exchange.result() == Values{0, 1}, "wrong result");
    if (rank == 1) peer_has_result.count_down();
  }));
}

TEST_CASE("many threads of each rank may call at once, in every style") {
  CHECK_NOTHROW(run_job(2, any_backend(), [](Runtime& runtime, int rank) {
    run_ranks(4, [&](int thread) {
      for (int step = 0; step < 150; ++step) {
        const std::size_t length = step % 10 == 0 ? 20000 : 1;
        Exchange exchange(runtime, Collective::kAllreduce, std::to_string(thread),
                          Values(length, step + thread));
        const int style = (step + thread + rank) % 4;
        if (style > 0) exchange.start();
        while (style == 2 && !exchange.poll()) std::this_thread::yield();
        while (style == 3 && !exchange.wait(Deadline::after(50us))) std::this_thread::yield();
        expect(exchange.result() == Values(length, 2 * (step + thread)), "wrong sum");
      }
    });
  }));
}

TEST_CASE("a rank that leaves at once fails no operation that all had agreed on") {
  const Setup setup = any_backend();
  const LocalJob job(3);
  CHECK_NOTHROW(run_ranks(3, [&](int rank) {
    for (int generation = 0; generation < 15; ++generation) {
      Runtime runtime(settings_for(job, rank, 3, setup));
      const std::size_t length = generation % 2 == 0 ? 1 : 300000;
      Exchange last(runtime, Collective::kBroadcast, "", Values(length, rank + 1));
      last.operation().description.root = generation % 3;
      expect(last.result() == Values(length, generation % 3 + 1), "wrong result");
    }
  }));
}

TEST_CASE("a peer's shutdown fails pending and later operations, and names the peer") {
  std::latch are_pending(2);
  CHECK_NOTHROW(run_job(3, any_backend(), [&](Runtime& runtime, int rank) {
    if (rank == 2) return are_pending.wait();
    Exchange pending(runtime, Collective::kAllreduce, "x", {1});
    pending.start();
    are_pending.count_down();
    const std::string_view words = "has been shut down: rank 2 on localhost";
    expect_error([&] { pending.result(); }, ErrorKind::kShutDown, words);
    expect_error([&] { sum(runtime, 1); }, ErrorKind::kShutDown, words);
  }));
}

TEST_CASE("a shutdown ends the wait of another thread of the same rank") {
  std::latch has_left(1);
  CHECK_NOTHROW(run_job(2, any_backend(), [&](Runtime& runtime, int rank) {
    if (rank == 1) return has_left.wait();
    run_ranks(2, [&](int thread) {
      if (thread == 0) {
        expect_error([&] { sum(runtime, 1); }, ErrorKind::kShutDown, "on this rank");
      } else {
        std::this_thread::sleep_for(10ms);
        runtime.shut_down();
      }
    });
    has_left.count_down();
  }));
}

TEST_CASE("the death of a rank ends every wait with its cause") {
  const Setup setup = any_backend();
  LocalJob job(3);
  std::latch are_ready(3);
  std::latch have_failed(2);
  CHECK_NOTHROW(run_ranks(3, [&](int rank) {
    Runtime runtime(settings_for(job, rank, 3, setup));
    are_ready.arrive_and_wait();
    if (rank == 1) {
      job.rank_exited(1, "was killed by signal 9");
      return have_failed.wait();
    }
    expect_error([&] { sum(runtime, 1); }, ErrorKind::kJobFailed,
                 "rank 1 on localhost was killed by signal 9");
    have_failed.count_down();
  }));
}

TEST_CASE("a result that cannot be allocated fails the job, with one cause for all") {
  CHECK_NOTHROW(run_job(3, any_backend(), [](Runtime& runtime, int rank) {
    Exchange gather(runtime, Collective::kAllgather, "big", {1, 2});
    if (rank == 1) gather.operation().allocate = [](auto...) -> void* { return nullptr; };
    expect_error([&] { gather.result(); }, ErrorKind::kJobFailed,
                 "rank 1 on localhost cannot allocate the result of 'big': 6 rows of 4 bytes");
  }));
}

TEST_CASE("ranks whose tuning differs are refused at init") {
  const LocalJob job(2);
  CHECK_NOTHROW(run_ranks(2, [&](int rank) {
    const Settings settings = settings_for(job, rank, 2, {{.cache_capacity = 10U + rank}});
    expect_error([&] { const Runtime runtime(settings); }, ErrorKind::kJobFailed,
                 "HOROVOD_CACHE_CAPACITY=11");
  }));
}

}  // namespace
}  // namespace hvd::testing
