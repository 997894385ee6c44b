// The tests run the server's event loop by hand, so that events can pile up as on a busy machine.
#include <asio/io_context.hpp>
#include <catch2/catch.hpp>
#include <future>
#include <thread>
#include <utility>

#include "raw_client.h"
#include "rendezvous/server.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;

using Client = std::unique_ptr<testing::RawClient>;

// Returns the client, once the server has read the messages and then the worker's Join.
Client join(asio::io_context& loop, const Server& server, const Secret& secret, int worker,
            std::vector<RankMessage> messages = {}) {
  const RendezvousAddress address{"127.0.0.1", server.port(), secret};
  auto dialled =
      std::async(std::launch::async, [&] { return std::make_unique<testing::RawClient>(address); });
  while (dialled.wait_for(0s) != std::future_status::ready) loop.run_one_for(1ms);
  Client client = dialled.get();
  messages.emplace_back(Join{.host = "n", .members = {worker}});
  for (const RankMessage& message : messages) client->send(encode(message));
  while (!server.is_connected(worker)) loop.run_one();
  return client;
}

TEST_CASE("a host whose agent has disconnected is silent, even before the loop has read that") {
  asio::io_context loop(1);
  const Secret secret = Secret::generate();
  const Server server(loop, Endpoint::loopback(), secret, 2, Log(), [](const ServerEvent&) {});
  const Client agent = join(loop, server, secret, 0, {AgentHello{7, 30}});
  CHECK(server.silence_of_host(7) == 0s);

  agent->close();
  const Clock::time_point hang_guard = Clock::now() + 10s;
  while (server.silence_of_host(7) == 0s && Clock::now() < hang_guard) std::this_thread::yield();
  CHECK(server.silence_of_host(7) == Clock::duration::max());
}

TEST_CASE("each lost rank has its own timeout for an exit status, even as another's expires") {
  asio::io_context loop(1);
  const Secret secret = Secret::generate();
  std::vector<Fault> faults;
  Server server(loop, Endpoint::loopback(), secret, 2, Log(), [&](const ServerEvent& event) {
    if (const auto* failed = std::get_if<server_event::Failed>(&event))
      faults.push_back(failed->fault);
  });
  const Client first = join(loop, server, secret, 0);
  const Client second = join(loop, server, secret, 1);

  first->close();
  while (server.is_connected(0)) loop.run_one();
  server.rank_exited(0, "n", "was killed");
  loop.poll();
  second->close();
  std::this_thread::sleep_for(600ms);

  const Clock::time_point resumed = Clock::now();
  while (faults.size() < 2) loop.run_one();
  CHECK(faults == std::vector{Fault::kGone, Fault::kVanished});
  CHECK(Clock::now() - resumed >= 500ms);
}

}  // namespace
}  // namespace hvd
