// Sessions against a real server on loopback.
#include <catch2/catch.hpp>
#include <future>

#include "raw_client.h"
#include "support/local_job.h"

namespace hvd::testing {
namespace {

using Catch::Matchers::Contains;
using Sessions = std::vector<std::unique_ptr<Session>>;

Sessions join_all(const LocalJob& job, int size) {
  Sessions sessions(size);
  run_ranks(size, [&](int rank) {
    sessions[rank] = std::make_unique<Session>(job.address(), Join{rank, size, "n"}, WaitLimit{});
  });
  return sessions;
}

GenerationEnd first_ending(Session& session) {
  std::promise<GenerationEnd> promise;
  const Session::Watch watch =
      session.watch([&, is_first = true](const GenerationEnd& ending) mutable {
        if (std::exchange(is_first, false)) promise.set_value(ending);
      });
  return promise.get_future().get();
}

Error error_of_endless_get(Session& session) {
  return error_of([&] { session.get("never", nullptr); });
}

TEST_CASE("ranks learn their hosts, and exchange values and votes") {
  const LocalJob job(3);
  CHECK_NOTHROW(run_ranks(3, [&](int rank) {
    Session session(job.address(), {rank, 3, rank == 1 ? "b" : "a"}, {});
    expect(session.describe(1) == "rank 1 on b" && session.describe(2) == "rank 2 on a", "hosts");
    expect(session.local_address() == "127.0.0.1", session.local_address());

    const auto value_of = [](int owner) { return std::string(1 << 20, static_cast<char>(owner)); };
    session.put(std::to_string(rank), value_of(rank));
    const int next = (rank + 1) % 3;
    expect(session.get(std::to_string(next), nullptr) == value_of(next), "wrong value");

    expect(session.vote("first", 3, "", nullptr).empty(), "nobody objected");
    expect(session.vote("second", 3, rank == 2 ? "no" : "", nullptr) == "no", "rank 2 objected");
    session.leave("");
  }));
}

TEST_CASE("several threads may use one session") {
  const LocalJob job(1);
  Session session(job.address(), {0, 1, "n"}, {});
  CHECK_NOTHROW(run_ranks(4, [&](int thread) {
    for (int step = 0; step < 20; ++step) {
      const std::string key = std::to_string(step);
      expect(session.vote(key, 4, step % 4 == thread ? key : "", nullptr) == key, "wrong outcome");
    }
  }));
}

TEST_CASE("a job re-forms again and again, with an empty store and whoever is ahead") {
  const LocalJob job(3);
  CHECK_NOTHROW(run_ranks(3, [&](int rank) {
    for (unsigned generation = 0; generation < 30; ++generation) {
      Session session(job.address(), {rank, 3, "n"}, {});
      expect(session.welcome().generation == generation, "wrong generation");
      if (rank == 0) session.put("key", std::to_string(generation));
      expect(session.get("key", nullptr) == std::to_string(generation), "a stale value");
      session.leave("");
    }
  }));
}

TEST_CASE("a departure reaches the others with its progress, and the store stays open") {
  const LocalJob job(3);
  const Sessions sessions = join_all(job, 3);
  sessions[1]->leave("batch 7");
  for (const int rank : {0, 2}) {
    const GenerationEnd ending = first_ending(*sessions[rank]);
    CHECK(ending.error.kind() == ErrorKind::kShutDown);
    CHECK_THAT(ending.error.what(), Contains("rank 1 on n called shutdown()"));
    CHECK(ending.progress == "batch 7");
  }
  sessions[0]->put("key", "value");
  CHECK(sessions[2]->get("key", nullptr) == "value");
}

TEST_CASE("the first cause of a failure ends every wait and reaches every watcher") {
  LocalJob job(3);
  Sessions sessions = join_all(job, 3);
  std::string cause;
  SECTION("a report") {
    sessions[1]->report_failure("ran out of memory");
    cause = "rank 1 on n ran out of memory";
  }
  SECTION("an exit") {
    job.rank_exited(1, "was killed");
    cause = "rank 1 on n was killed";
  }
  SECTION("a session that ends without leave()") {
    sessions[1].reset();
    cause = "rank 1 on n gave up during init";
  }
  CHECK(error_of_endless_get(*sessions[0]).what() == cause);
  job.rank_exited(0, "exited with status 1");
  CHECK(error_of_endless_get(*sessions[2]).what() == cause);
  const GenerationEnd ending = first_ending(*sessions[2]);
  CHECK(ending.error.kind() == ErrorKind::kJobFailed);
  CHECK(ending.error.what() == cause);
  CHECK_FALSE(ending.progress);
}

TEST_CASE("a member whose connection breaks is named even if no launcher reports on it") {
  const LocalJob job(2);
  const RendezvousAddress address = job.address();
  RawClient member(address);
  member.send(encode(Join{1, 2, "n"}));
  Session session(address, {0, 2, "n"}, {});
  member.close();
  CHECK_THAT(error_of_endless_get(session).what(), Contains("rank 1 on n lost its connection"));
}

TEST_CASE("a watcher that has been removed hears nothing") {
  LocalJob job(1);
  Session session(job.address(), {0, 1, "n"}, {});
  int calls = 0;
  session.watch([&](const GenerationEnd&) { ++calls; }).reset();
  job.rank_exited(0, "was killed");
  first_ending(session);
  CHECK(calls == 0);
}

TEST_CASE("the end of the server fails its sessions, which can still leave") {
  auto job = std::make_unique<LocalJob>(1);
  const RendezvousAddress address = job->address();
  Session session(address, {0, 1, "n"}, {});
  job.reset();
  CHECK_THAT(error_of_endless_get(session).what(),
             Contains("rendezvous server at 127.0.0.1 ended"));
  CHECK_NOTHROW(session.leave(""));
}

TEST_CASE("a late rank is waited for past the deadline, until it exits") {
  LocalJob job(2);
  const Deadline deadline = Deadline::after(std::chrono::seconds(1));
  int checks_past_deadline = 0;
  const WaitLimit wait_limit{deadline, [&] {
                               if (deadline.has_passed() && ++checks_past_deadline == 2) {
                                 job.rank_exited(1, "exited with status 0");
                               }
                             }};
  const Error error =
      error_of([&] { const Session session(job.address(), {0, 2, "n"}, wait_limit); });
  CHECK_THAT(error.what(), Contains("rank 1 on localhost exited with status 0"));
}

TEST_CASE("a rank that interrupts its wait for the others may join again") {
  const LocalJob job(2);
  const WaitLimit impatient{.check = [] { throw Error(ErrorKind::kInterrupted, "Ctrl-C"); }};
  const Error error =
      error_of([&] { const Session session(job.address(), {0, 2, "n"}, impatient); });
  CHECK(error.kind() == ErrorKind::kInterrupted);
  CHECK(join_all(job, 2)[0]->welcome().generation == 0);
}

}  // namespace
}  // namespace hvd::testing
