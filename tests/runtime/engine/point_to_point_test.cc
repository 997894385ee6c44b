// Sends and receives.
#include <catch2/catch.hpp>
#include <latch>

#include "threaded_job.h"

namespace hvd::testing {
namespace {

class Message : public Exchange {
 public:
  Message(Runtime& runtime, Collective kind, int peer, const std::string& name, Values values)
      : Exchange(runtime, kind, name, std::move(values)) {
    operation().description.root = peer;
    in(runtime.point_to_point());
  }
};

class FromAny : public Message {
 public:
  FromAny(Runtime& runtime, std::vector<int> senders)
      : Message(runtime, Collective::kReceive, 0, "", {0}) {
    operation().senders = std::move(senders);
    operation().found_rank = &sender;
  }

  std::int32_t sender = -1;
};

void send(Runtime& runtime, int to, Values values, const std::string& name = "") {
  Message(runtime, Collective::kSend, to, name, std::move(values)).result();
}

Values receive(Runtime& runtime, int from, std::size_t count, const std::string& name = "") {
  return Message(runtime, Collective::kReceive, from, name, Values(count)).result();
}

TEST_CASE("a ring of blocking sends of any size completes, even a ring of one") {
  const int size = GENERATE(1, 2, 3);
  const Setup setup{.tuning = {.allow_shared_memory = GENERATE(true, false)}};
  CHECK_NOTHROW(run_job(size, setup, [&](Runtime& runtime, int rank) {
    const int before = (rank + size - 1) % size;
    for (const std::size_t count : {0, 1, 5'000'000}) {
      send(runtime, (rank + 1) % size, Values(count, rank));
      expect(receive(runtime, before, count) == Values(count, before), "wrong data");
    }
  }));
}

TEST_CASE("messages match by name, and equal names by order, whichever end comes first") {
  std::latch receive_is_posted(1);
  CHECK_NOTHROW(run_job(2, {}, [&](Runtime& runtime, int rank) {
    if (rank == 0) {
      receive_is_posted.wait();
      for (const int value : {1, 2, 3, 4}) send(runtime, 1, {value}, value % 2 == 0 ? "even" : "");
      return;
    }
    Message early(runtime, Collective::kReceive, 0, "even", {0});
    early.start();
    receive_is_posted.count_down();
    expect(receive(runtime, 0, 1, "even") == Values{4} && early.result() == Values{2}, "named");
    expect(receive(runtime, 0, 1) == Values{1} && receive(runtime, 0, 1) == Values{3}, "unnamed");
  }));
}

TEST_CASE("a message goes to the earliest receive, whether that names its sender or not") {
  std::latch are_posted(1);
  CHECK_NOTHROW(run_job(3, any_backend(), [&](Runtime& runtime, int rank) {
    if (rank == 2) {
      are_posted.wait();
      for (const int value : {1, 2, 3}) send(runtime, 0, {value});
    } else if (rank == 0) {
      Message first(runtime, Collective::kReceive, 2, "", {0});
      FromAny second(runtime, {1, 2});
      Message third(runtime, Collective::kReceive, 2, "", {0});
      for (Message* each : std::initializer_list<Message*>{&first, &second, &third}) each->start();
      are_posted.count_down();
      expect(first.result() == Values{1} && second.result() == Values{2} &&
                 third.result() == Values{3} && second.sender == 2,
             "the order");
    }
  }));
}

TEST_CASE("a receive from any rank takes the oldest message, and fails once all senders are gone") {
  CHECK_NOTHROW(run_job(3, any_backend(), [&](Runtime& runtime, int rank) {
    if (rank != 0) {
      if (rank == 1) receive(runtime, 0, 1, "go");
      send(runtime, 0, {rank});
      return send(runtime, 0, {0}, "sent");
    }
    receive(runtime, 2, 1, "sent");
    send(runtime, 1, {0}, "go");
    receive(runtime, 1, 1, "sent");
    for (const int sender : {2, 1}) {
      FromAny message(runtime, {1, 2});
      expect(message.result() == Values{sender} && message.sender == sender, "the oldest");
    }
    expect_error([&] { FromAny(runtime, {1, 2}).result(); }, ErrorKind::kShutDown, "has left");
  }));
}

TEST_CASE("a message of the wrong shape fails its receive, and the next one arrives") {
  CHECK_NOTHROW(run_job(2, {}, [](Runtime& runtime, int rank) {
    if (rank == 0) {
      send(runtime, 1, {1, 2});
      return send(runtime, 1, {3});
    }
    expect_error([&] { receive(runtime, 0, 1); }, ErrorKind::kMismatch,
                 "rank 0 sent int32 [2], but rank 1 receives into int32 [1]");
    expect(receive(runtime, 0, 1) == Values{3}, "the next message");
  }));
}

TEST_CASE("what a rank sent before it left arrives, and a further receive fails") {
  const bool sends = GENERATE(true, false);
  const bool leaves_first = GENERATE(true, false);
  const Setup setup{.tuning = {.allow_shared_memory = GENERATE(true, false)}};
  for (int attempt = 0; attempt < 5; ++attempt) {
    std::latch has_left(1);
    CHECK_NOTHROW(run_job(3, setup, [&](Runtime& runtime, int rank) {
      if (rank == 0) {
        if (sends) send(runtime, 1, Values(300'000, 7));
        runtime.shut_down();
        return has_left.count_down();
      }
      if (leaves_first) has_left.wait();
      if (rank == 2) return send(runtime, 1, {9});
      if (sends) expect(receive(runtime, 0, 300'000) == Values(300'000, 7), "its last message");
      expect_error([&] { receive(runtime, 0, 1); }, ErrorKind::kShutDown, "rank 0 on localhost");
      expect(receive(runtime, 2, 1) == Values{9}, "the others' messages");
    }));
  }
}

TEST_CASE("a failure of the job, or a shutdown, ends a receive") {
  LocalJob job(2);
  std::latch is_waiting(1);
  std::latch has_failed(1);
  CHECK_NOTHROW(run_ranks(2, [&](int rank) {
    Runtime runtime(settings_for(job, rank, 2, {}));
    Message never(runtime, Collective::kReceive, 1 - rank, "", {0});
    sum(runtime, 1);
    never.start();
    if (rank == 0) {
      is_waiting.wait();
      job.rank_exited(1, "was killed");
      has_failed.wait();
      runtime.shut_down();
      expect(never.poll(), "it is still pending");
    } else {
      is_waiting.count_down();
      expect_error([&] { never.result(); }, ErrorKind::kJobFailed, "was killed");
      has_failed.count_down();
    }
  }));
}

}  // namespace
}  // namespace hvd::testing
