// What every backend's negotiation rounds must do.
#include <fmt/core.h>

#include <atomic>
#include <catch2/catch.hpp>
#include <latch>

#include "common/scope_exit.h"
#include "reference.h"
#include "team.h"

namespace hvd::testing {
namespace {

using std::chrono::milliseconds;

std::string joined(const std::vector<std::string_view>& parts) {
  std::string whole;
  for (const std::string_view part : parts) whole += part;
  return whole;
}

// Returns text that differs for each round and rank, at every position.
std::string text_of(std::size_t length, int round, int rank) {
  const Bytes bytes = random_bytes(length, round * 100 + rank);
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::string text_of_all(std::size_t length, int round, const Subject& subject) {
  std::string whole;
  for (const int rank : subject.ranks_by_host()) whole += text_of(length, round, rank);
  return whole;
}

const RoundResult& finish(Rounds& rounds) {
  const RoundResult* result = nullptr;
  while (result == nullptr) result = rounds.await_end(Deadline::never());
  return *result;
}

void expect_round(Rounds& rounds, int round, int rank, const Subject& subject,
                  bool peers_may_sleep) {
  rounds.begin(text_of(5, round, rank), {}, peers_may_sleep);
  expect(joined(finish(rounds).messages) == text_of_all(5, round, subject), "wrong messages");
}

void expect_sum_of_ones(Backend& backend, int size) {
  std::byte value{1};
  backend.allreduce({&value, 1}, {&value, 1}, {DataType::kUint8});
  expect(std::to_integer<int>(value) == size, "wrong sum");
}

TEST_CASE("a round gives every member all messages in one order, with transfers between") {
  for (const Subject& subject : small_subjects({1, 2, 3, 4, 7})) {
    INFO(subject.name);
    Team team(subject);
    CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
      for (int round = 0; round < 30; ++round) {
        expect_round(backend.rounds(), round, rank, subject, round % 4 < 2);
        if (round % 3 == 0) expect_sum_of_ones(backend, subject.size);
      }
    }));
  }
}

TEST_CASE("messages of any length arrive whole, beside empty ones") {
  for (const Subject& subject : small_subjects()) {
    INFO(subject.name);
    // Try lengths around the capacity of a shared memory slot (with the note that precedes it) and
    // around the capacity of a Gloo inbox.
    const std::size_t slot = subject.pass_bytes + 48;
    const std::vector<std::size_t> lengths{0,     slot - 1, slot,  slot + 1, 3 * slot,
                                           16378, 16379,    16380, 40000};
    Team team(subject);
    CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
      for (int round = 0; round < 2 * std::ssize(lengths); ++round) {
        // First only one rank sends a message. Then all ranks do, with different lengths.
        const auto message_of = [&](int member) {
          if (round < std::ssize(lengths) && member != round % subject.size) return std::string();
          const int shift = round < std::ssize(lengths) ? 0 : member;
          return text_of(lengths[(round + shift) % lengths.size()], round, member);
        };
        std::string expected;
        for (const int member : subject.ranks_by_host()) expected += message_of(member);
        backend.rounds().begin(message_of(rank), {}, false);
        expect(joined(finish(backend.rounds()).messages) == expected,
               fmt::format("round {}", round));
      }
    }));
  }
}

TEST_CASE("an inline payload gets the bits of an allreduce, if every member sent as much") {
  std::vector<Subject> subjects = small_subjects({1, 2, 3, 4, 7});
  for (Subject& subject : real_subjects({3})) subjects.push_back(std::move(subject));
  for (const Subject& subject : subjects) {
    INFO(subject.name);
    Team team(subject);
    std::size_t most = SIZE_MAX;
    for (int rank = 0; rank < subject.size; ++rank) {
      most = std::min(most, team.backend(rank).traits().max_payload);
    }
    CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
      const auto carry = [&](std::size_t message_bytes, const Bytes& input, Reduction reduction) {
        const InlinePayload payload{{reinterpret_cast<const char*>(input.data()), input.size()},
                                    reduction};
        backend.rounds().begin(text_of(message_bytes, 0, rank), payload, false);
        const RoundResult& result = finish(backend.rounds());
        expect(joined(result.messages) == text_of_all(message_bytes, 0, subject), "messages");
        const auto bytes = std::as_bytes(std::span(result.payload));
        return Bytes(bytes.begin(), bytes.end());
      };
      for (const DataType type : {DataType::kBfloat16, DataType::kFloat32}) {
        const std::size_t message_bytes = type == DataType::kFloat32 ? 9 : 2 * subject.pass_bytes;
        for (const Reduction& reduction : all_reductions(type, subject.size)) {
          if (is_integer(type) && reduction.op == ReduceOp::kAverage) continue;  // Sent as sums.
          const Bytes input = noisy_floats(type, most / size_of(type), rank);
          Bytes sum(most);
          backend.allreduce({input.data(), most}, {sum.data(), most}, reduction);
          const std::size_t length = reduction.op == ReduceOp::kSum ? message_bytes : 0;
          expect_equal(carry(length, input, reduction), sum, describe(reduction));
        }
      }
      for (int odd_one = 0; odd_one < subject.size && subject.size > 1; ++odd_one) {
        const Bytes input(rank == odd_one ? 8 * (odd_one % 2) : 4);
        expect(carry(9, input, {}).empty(), "unequal payloads counted");
      }
    }));
  }
}

TEST_CASE("members that wait for a peer are woken by whoever begins the round") {
  for (const Subject& subject : small_subjects({2, 3, 4, 7})) {
    INFO(subject.name);
    Team team(subject);
    std::atomic<int> last_begun = -1;
    CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
      for (int round = 0; round < 4 * subject.size; ++round) {
        if (round % subject.size == rank) {
          // In the first rounds, give the other ranks time to fall asleep. Later rounds race with
          // them.
          if (round < subject.size) std::this_thread::sleep_for(milliseconds(5));
          last_begun = round;
        } else {
          expect(backend.rounds().await_peer(Deadline::never()), "woken by nobody");
          expect(last_begun == round, "no peer has begun this round");
        }
        expect_round(backend.rounds(), round, rank, subject, true);
        if (round % 2 == 0) expect_sum_of_ones(backend, subject.size);
      }
    }));
  }
}

TEST_CASE("wake ends one wait, whether it comes before or during it, and the round resumes") {
  for (const Subject& subject : small_subjects({2, 3})) {
    for (const bool comes_first : {true, false}) {
      INFO(subject.name << (comes_first ? ", before" : ", during"));
      Team team(subject);
      std::latch others_may_begin(1);
      CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
        Rounds& rounds = backend.rounds();
        if (rank > 0) {
          others_may_begin.wait();
          expect_round(rounds, 0, rank, subject, true);
          return;
        }
        const auto is_woken = [&](const std::function<bool()>& wait) {
          if (comes_first) rounds.wake();
          const std::jthread waker([&] {
            if (comes_first) return;
            std::this_thread::sleep_for(milliseconds(10));
            rounds.wake();
          });
          return !wait();
        };
        {
          const ScopeExit release([&] { others_may_begin.count_down(); });
          expect(is_woken([&] { return rounds.await_peer(Deadline::never()); }), "await_peer");
          rounds.begin(text_of(5, 0, rank), {}, true);
          expect(is_woken([&] { return rounds.await_end(Deadline::never()); }), "await_end");
        }
        const RoundResult* result = rounds.await_end(Deadline::never());
        expect(result != nullptr, "one wake ended two waits");
        expect(joined(result->messages) == text_of_all(5, 0, subject), "wrong messages");
      }));
    }
  }
}

TEST_CASE("an abandoned wait for a peer does not hold up a round without sleepers") {
  for (const Subject& subject : small_subjects({3})) {
    INFO(subject.name);
    Team team(subject);
    team.run([](int, Backend& backend) {
      backend.rounds().wake();
      expect(!backend.rounds().await_peer(Deadline::never()), "no peer has begun");
    });
    CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
      expect_round(backend.rounds(), 0, rank, subject, false);
      expect_round(backend.rounds(), 1, rank, subject, true);
    }));
  }
}

TEST_CASE("a member without peers sleeps until it is woken") {
  for (const Subject& subject : small_subjects({1})) {
    INFO(subject.name);
    Team team(subject);
    CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
      const std::jthread waker([&] { backend.rounds().wake(); });
      expect(!backend.rounds().await_peer(Deadline::never()), "there is no peer");
      expect_round(backend.rounds(), 0, rank, subject, true);
    }));
  }
}

TEST_CASE("a storm of wake-ups loses no round and disturbs no transfer") {
  for (const Subject& subject : small_subjects({2, 3, 4})) {
    INFO(subject.name);
    Team team(subject);
    const std::jthread storm([&](const std::stop_token& stop) {
      for (int count = 0; !stop.stop_requested(); ++count) {
        team.backend(count % subject.size).rounds().wake();
        std::this_thread::sleep_for(std::chrono::microseconds(count % 50));
      }
    });
    CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
      for (int round = 0; round < 300; ++round) {
        backend.allow_spinning(round % 16 < 8);
        while (round % subject.size != rank && !backend.rounds().await_peer(Deadline::never())) {
        }
        expect_round(backend.rounds(), round, rank, subject, true);
        if (round % 5 == 0) expect_sum_of_ones(backend, subject.size);
      }
    }));
  }
}

TEST_CASE("no wake-up is lost to a wait that is just beginning") {
  for (const Subject& subject : small_subjects({2, 3})) {
    INFO(subject.name);
    Team team(subject);
    // Rank 1 begins no round, so only its wake() can end each wait of rank 0.
    constexpr int kWaits = 2000;
    std::atomic<int> ended = 0;
    CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
      for (int wait = 0; wait < kWaits; ++wait) {
        if (rank == 0) {
          if (!backend.rounds().await_peer(Deadline::never())) ++ended;
          ended.notify_one();
        } else if (rank == 1) {
          team.backend(0).rounds().wake();
          ended.wait(wait);
        }
      }
    }));
    CHECK(ended == kWaits);
  }
}

TEST_CASE("one thread may begin a round and another end it") {
  for (const Subject& subject : small_subjects({3})) {
    INFO(subject.name);
    Team team(subject);
    team.run(
        [](int rank, Backend& backend) { backend.rounds().begin(text_of(5, 0, rank), {}, true); });
    CHECK_NOTHROW(team.run([&](int, Backend& backend) {
      expect(joined(finish(backend.rounds()).messages) == text_of_all(5, 0, subject),
             "wrong messages");
    }));
  }
}

TEST_CASE("a wait ends at its deadline and can be resumed") {
  for (const Subject& subject : small_subjects({2})) {
    INFO(subject.name);
    Team team(subject);
    Rounds& rounds = team.backend(0).rounds();
    for (const bool spins : {false, true}) {
      team.backend(0).allow_spinning(spins);
      const Deadline first = Deadline::after(milliseconds(5));
      CHECK_FALSE(rounds.await_peer(first));
      CHECK(first.has_passed());
      rounds.begin("a", {}, true);
      CHECK(rounds.await_end(first) == nullptr);
      const Deadline second = Deadline::after(milliseconds(5));
      CHECK(rounds.await_end(second) == nullptr);
      CHECK(second.has_passed());

      CHECK(team.backend(1).rounds().await_peer(first));
      team.backend(1).rounds().begin("b", {}, true);
      CHECK(joined(finish(team.backend(1).rounds()).messages) == "ab");
      const RoundResult* result = rounds.await_end(first);
      REQUIRE(result != nullptr);
      CHECK(joined(result->messages) == "ab");
    }
  }
}

}  // namespace
}  // namespace hvd::testing
