// What every backend must do when it is aborted, and when a peer goes away.
#include <array>
#include <catch2/catch.hpp>
#include <latch>
#include <map>

#include "backends/tcp/tcp_backend.h"
#include "reference.h"
#include "team.h"

namespace hvd::testing {
namespace {

using std::chrono::milliseconds;

// The buffers are freed as the call returns, so the sanitizers notice if a backend still uses them.
struct Buffers {
  Buffers(int size, std::size_t share) : input(size * share), output(size * share) {
    for (int rank = 0; rank < size; ++rank) parts.add(share);
  }

  InputSpans in() const { return {input.data(), input.size()}; }
  OutputSpans out() { return {output.data(), output.size()}; }
  InputSpans own_in() const { return {input.data(), parts.largest()}; }
  OutputSpans own_out() { return {output.data(), parts.largest()}; }

  Bytes input;
  Bytes output;
  Partition parts;
};

using Wait = std::function<void(Backend&, Buffers)>;

// Returns every kind of blocking call. None of them can complete without the last rank.
std::map<std::string, Wait> every_wait(int size) {
  const Reduction sum{DataType::kUint8};
  return {
      {"allreduce", [=](Backend& b, Buffers m) { b.allreduce(m.in(), m.out(), sum); }},
      {"reducescatter",
       [=](Backend& b, Buffers m) { b.reducescatter(m.in(), m.parts, m.own_out(), sum); }},
      {"allgather", [](Backend& b, Buffers m) { b.allgather(m.own_in(), m.out(), m.parts); }},
      {"broadcast", [=](Backend& b, Buffers m) { b.broadcast(m.in(), m.out(), size - 1); }},
      {"alltoall", [](Backend& b, Buffers m) { b.alltoall(m.in(), m.parts, m.out(), m.parts); }},
      {"await_peer", [](Backend& b, const Buffers&) { b.rounds().await_peer(Deadline::never()); }},
      {"await_end",
       [](Backend& b, const Buffers&) {
         b.rounds().begin("message", {}, true);
         b.rounds().await_end(Deadline::never());
       }},
  };
}

void expect_cause(const Error& error, const std::string& text) {
  expect(error.kind() == ErrorKind::kJobFailed && error.what() == text, error.what());
}

TEST_CASE("abort ends every kind of wait with the first cause, whether before or during it") {
  for (const Subject& subject : small_subjects({3})) {
    for (const auto& entry : every_wait(subject.size)) {
      for (const bool comes_first : {true, false}) {
        INFO(subject.name << ", " << entry.first << (comes_first ? ", before" : ", during"));
        Team team(subject);
        const auto abort_twice = [&] {
          team.abort_all(Error(ErrorKind::kJobFailed, "first"));
          team.abort_all(Error(ErrorKind::kShutDown, "second"));
        };
        if (comes_first) abort_twice();
        CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
          if (rank < 2) {
            backend.allow_spinning(true);
            expect_cause(error_of([&] { entry.second(backend, Buffers(3, 300)); }), "first");
          } else if (!comes_first) {
            std::this_thread::sleep_for(milliseconds(10));
            abort_twice();
          }
        }));
      }
    }
  }
}

TEST_CASE("a transfer that is aborted at any moment leaves its buffers alone") {
  for (const Subject& subject : real_subjects({3})) {
    for (const auto& entry : every_wait(subject.size)) {
      if (entry.first.starts_with("await")) continue;
      INFO(subject.name << ", " << entry.first);
      Team team(subject);
      // Connect first. Otherwise one rank's abort would break the connections before its peer has
      // been aborted too.
      team.run([&](int, Backend& backend) { entry.second(backend, Buffers(3, 1)); });
      std::latch running(subject.size);
      const std::jthread aborter([&] {
        running.wait();
        std::this_thread::sleep_for(milliseconds(3));
        team.abort_all(Error(ErrorKind::kJobFailed, "stop"));
      });
      CHECK_NOTHROW(team.run([&](int, Backend& backend) {
        running.count_down();
        const auto repeat = [&] {
          while (true) entry.second(backend, Buffers(3, 200 << 10));
        };
        expect_cause(error_of(repeat), "stop");
      }));
    }
  }
}

TEST_CASE("a member may leave as soon as its own part is done") {
  for (const Subject& subject : real_subjects({2, 3})) {
    for (const auto& entry : every_wait(subject.size)) {
      if (entry.first == "await_peer") continue;
      INFO(subject.name << ", " << entry.first);
      Team team(subject);
      CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
        backend.rounds().begin("agreed", {}, false);
        backend.rounds().await_end(Deadline::never());
        entry.second(backend, Buffers(subject.size, 300 << 10));
        team.dismiss(rank);
      }));
    }
  }
}

TEST_CASE("over TCP, a peer that goes away ends every kind of wait with a transport error") {
  const Subject subject = tcp_subject(2, TcpBackend::kChunkBytes);
  for (const auto& entry : every_wait(2)) {
    INFO(entry.first);
    Team team(subject);
    CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
      if (rank == 1) {
        std::this_thread::sleep_for(milliseconds(5));
        team.dismiss(rank);
        return;
      }
      const Error error = error_of([&] { entry.second(backend, Buffers(2, 300)); });
      expect(error.kind() == ErrorKind::kTransport, error.what());
      expect(std::string(error.what()).starts_with("cannot talk to rank 1 on localhost"),
             error.what());
    }));
  }
}

TEST_CASE("over TCP, a failure of the job ends the wait for a peer that never connects") {
  JoinedRanks ranks(2);
  CHECK_NOTHROW(run_ranks(2, [&](int rank) {
    if (rank == 1) {
      std::this_thread::sleep_for(milliseconds(20));
      ranks.job().rank_exited(1, "was killed");
      return;
    }
    const auto connect = [&] { const TcpBackend backend(ranks.world(0), concatenate, nullptr); };
    expect_cause(error_of(connect), "rank 1 on localhost was killed");
  }));
}

TEST_CASE("over TCP, a peer may take longer to connect than the silence limit") {
  const int late_rank = 1;  // Rank 0 waits for it to connect, and rank 2 for its address.
  JoinedRanks ranks(3);
  CHECK_NOTHROW(run_ranks(3, [&](int rank) {
    Group group = ranks.world(rank);
    group.silence_limit = std::chrono::seconds(1);
    if (rank == late_rank) std::this_thread::sleep_for(milliseconds(1200));
    TcpBackend backend(group, concatenate, nullptr);
    auto sum = static_cast<std::byte>(1 << rank);
    backend.allreduce({&sum, 1}, {&sum, 1}, {DataType::kUint8});
    expect(sum == std::byte{7}, "wrong sum");
  }));
}

TEST_CASE("over TCP, abort ends the wait for a peer to connect, and for one to listen") {
  const int rank = GENERATE(0, 1);
  JoinedRanks ranks(2);
  Mesh mesh(ranks.world(rank));
  const std::jthread aborter([&] {
    std::this_thread::sleep_for(milliseconds(20));
    mesh.abort(Error(ErrorKind::kJobFailed, "stop"));
  });
  CHECK_NOTHROW(expect_cause(error_of([&] { mesh.connect({1 - rank}, 1, nullptr); }), "stop"));
}

}  // namespace
}  // namespace hvd::testing
