// A server whose loop the test turns by hand, so that events can pile up as on a busy machine.
#include "rendezvous/server.h"

#include <sys/socket.h>

#include <utility>

#include <asio/io_context.hpp>
#include <catch2/catch.hpp>
#include <future>
#include <thread>

#include "rendezvous/dial.h"
#include "rendezvous/frame.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;

TEST_CASE("a lost rank has its own time for an exit status, though another's has just run out") {
  asio::io_context loop(1);
  const Secret secret = Secret::generate();
  std::vector<Fault> faults;
  Server server(loop, Endpoint::loopback(), secret, 2, Log(), [&](const News& news) {
    if (const auto* failed = std::get_if<news::Failed>(&news)) faults.push_back(failed->fault);
  });
  const auto join_alone = [&](int worker) {
    const Endpoint endpoint = Endpoint::resolve("127.0.0.1", server.port())[0];
    auto dialled = std::async(std::launch::async, [&] { return dial(endpoint, secret, {}); });
    while (dialled.wait_for(0s) != std::future_status::ready) loop.run_one_for(1ms);
    Descriptor socket = dialled.get();
    std::string frame;
    append_frame(frame, encode(Join{.host = "n", .members = {worker}}));
    REQUIRE(::send(socket.get(), frame.data(), frame.size(), MSG_NOSIGNAL) == std::ssize(frame));
    while (!server.is_connected(worker)) loop.run_one();
    return socket;
  };
  Descriptor first = join_alone(0);
  Descriptor second = join_alone(1);

  first.close();
  while (server.is_connected(0)) loop.run_one();
  server.rank_exited(0, "n", "was killed");
  loop.poll();
  second.close();
  std::this_thread::sleep_for(600ms);

  const Clock::time_point resumed = Clock::now();
  while (faults.size() < 2) loop.run_one();
  CHECK(faults == std::vector{Fault::kGone, Fault::kVanished});
  CHECK(Clock::now() - resumed >= 500ms);
}

}  // namespace
}  // namespace hvd
