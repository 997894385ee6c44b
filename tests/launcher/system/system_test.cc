#include <catch2/catch.hpp>
#include <chrono>

#include "launcher/system/descendants.h"
#include "launcher/system/event_loop.h"

namespace hvd::launcher {
namespace {

TEST_CASE("a process cannot hide behind an odd name") {
  const auto process = parse_process_stat("42 (a) S 1 1 (b\n) S 7 9 9 0 -1");
  REQUIRE(process);
  CHECK(process->pid == 42);
  CHECK(process->parent == 7);
  CHECK(process->group == 9);
  CHECK_FALSE(parse_process_stat(""));
}

TEST_CASE("a timer that is cancelled when already due does not run") {
  EventLoop loop;
  Timer first(loop);
  Timer second(loop);
  Timer last(loop);
  std::string order;
  const auto past = Clock::now() - std::chrono::seconds(3);
  first.set(past, [&] {
    order += "first ";
    second.cancel();
  });
  second.set(past + std::chrono::seconds(1), [&] { order += "second "; });
  last.set(past + std::chrono::seconds(2), [&] {
    order += "last";
    loop.stop();
  });
  loop.run();
  CHECK(order == "first last");
}

TEST_CASE("a task that is posted to a loop that has gone is dropped") {
  const EventLoop::Poster post = EventLoop().poster();
  const auto captured = std::make_shared<bool>(false);
  post([captured] { *captured = true; });
  CHECK_FALSE(*captured);
  CHECK(captured.use_count() == 1);
}

}  // namespace
}  // namespace hvd::launcher
