// Every kind of pipe keeps the contract of Pipe.
#include <catch2/catch.hpp>
#include <future>
#include <random>

#include "backends/shm/shm_pipe.h"
#include "backends/tcp/tcp_pipe.h"
#include "team.h"

namespace hvd::testing {
namespace {

using MakeConnector = std::unique_ptr<PipeConnector> (*)(const Group&, PipeHandler);

// A pipe from rank 0 to rank 1.
struct OpenPipe {
  explicit OpenPipe(MakeConnector make) {
    for (const int rank : {0, 1}) {
      connectors.push_back(make(ranks.world(rank), [this](std::unique_ptr<Pipe> pipe) {
        accepted.set_value(std::move(pipe));
      }));
    }
    ends[0] = connectors[0]->open(1, nullptr);
    ends[0]->write("hello", {});
    ends[1] = accepted.get_future().get();
    REQUIRE(ends[1]->read_text() == "hello");
  }

  JoinedRanks ranks{2};
  std::promise<std::unique_ptr<Pipe>> accepted;
  std::vector<std::unique_ptr<PipeConnector>> connectors;
  std::array<std::unique_ptr<Pipe>, 2> ends;
};

MakeConnector any_pipe() { return GENERATE(&make_shm_pipe_connector, &make_tcp_pipe_connector); }

std::vector<std::byte> noise(std::size_t size) {
  std::minstd_rand random(size);
  std::vector<std::byte> bytes(size);
  for (std::byte& each : bytes) each = static_cast<std::byte>(random() >> 8);
  return bytes;
}

void expect_ended(const std::function<void()>& call) {
  expect(error_of(call).kind() == ErrorKind::kTransport, "the error is of another kind");
}

TEST_CASE("a pipe carries texts and bytes of any size, in order and both ways") {
  const OpenPipe pipe(any_pipe());
  CHECK_NOTHROW(run_ranks(2, [&](int rank) {
    Pipe& end = *pipe.ends.at(rank);
    for (const int writer : {0, 1}) {
      for (const std::size_t size : {0, 1, 65'531, 65'536, 7, 524'288, 1'500'001, 3}) {
        const std::vector<std::byte> bytes = noise(size);
        const std::string text(size % 1000, 't');
        if (rank == writer) {
          if (!end.try_write(text, bytes)) end.write(text, bytes);
          end.write_bytes(bytes);
          continue;
        }
        expect(end.read_text() == text, "wrong text");
        for (int copy = 0; copy < 2; ++copy) {
          std::vector<std::byte> room(size);
          end.read(room);
          expect(room == bytes, "wrong bytes");
        }
      }
    }
  }));
}

TEST_CASE("what was written before a pipe was closed arrives, and then reads fail") {
  OpenPipe pipe(any_pipe());
  const std::vector<std::byte> bytes = noise(30'000);
  pipe.ends[0]->write("last", bytes);
  CHECK_FALSE(pipe.ends[1]->has_ended());
  if (GENERATE(true, false)) pipe.ends[0]->break_off();
  pipe.ends[0].reset();
  pipe.connectors[0].reset();
  std::vector<std::byte> room(bytes.size());
  CHECK(pipe.ends[1]->read_text() == "last");
  pipe.ends[1]->read(room);
  CHECK(room == bytes);
  CHECK_NOTHROW(expect_ended([&] { pipe.ends[1]->read_text(); }));
  CHECK(pipe.ends[1]->has_ended());
}

TEST_CASE("breaking a pipe off wakes a reader at either end, and its own writer") {
  const OpenPipe pipe(any_pipe());
  const auto [waiter, is_writer] = GENERATE(table<int, bool>({{0, false}, {1, false}, {0, true}}));
  const std::vector<std::byte> too_many(is_writer ? std::size_t{64} << 20 : 0);
  CHECK_NOTHROW(run_ranks(2, [&, waiter = waiter](int thread) {
    Pipe& end = *pipe.ends.at(waiter);
    if (thread == 0) {
      return expect_ended(
          [&] { too_many.empty() ? void(end.read_text()) : end.write("", too_many); });
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    pipe.ends[0]->break_off();
  }));
}

TEST_CASE("a pipe in shared memory ends when the peer's socket closes, as at its death") {
  OpenPipe pipe(make_shm_pipe_connector);
  const int dying = GENERATE(0, 1);
  pipe.connectors[dying].reset();
  CHECK_NOTHROW(expect_ended([&] { pipe.ends.at(1 - dying)->read_text(); }));
}

}  // namespace
}  // namespace hvd::testing
