// Streams that move from one connection to the next. The cluster tests cut real links.
#include "net/resumable_socket.h"

#include <sys/socket.h>

#include <atomic>
#include <catch2/catch.hpp>
#include <future>
#include <random>
#include <thread>

#include "net/blocking_io.h"
#include "net/connector.h"
#include "net/dial.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;

WaitLimit a_while() { return {Deadline::after(60s)}; }

std::pair<Descriptor, Descriptor> tcp_pair() {
  const Descriptor listener = Endpoint::loopback().listen();
  Descriptor caller = connect_to(Endpoint::of(listener), a_while());
  await_socket(listener, POLLIN, a_while());
  return {std::move(caller),
          Descriptor(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK))};
}

// Makes a new connection for both ends. `is_abandoned` loses the callee's answer on its way.
void resume(ResumableSocket& caller, ResumableSocket& callee, std::uint64_t attempt,
            bool is_abandoned) {
  auto [calling, called] = tcp_pair();
  auto [unheard, unused] = tcp_pair();
  const std::jthread answering([&, &called = called, &unused = unused] {
    // The hello comes only once the caller has paused.
    receive_exactly(is_abandoned ? unused : called, 1, a_while());
    callee.resume_as_callee(std::move(called), attempt);
    unused.close();
    if (!is_abandoned) callee.catch_up({Deadline::after(1ms)});
  });
  if (is_abandoned) {
    CHECK_THROWS_AS(caller.resume_as_caller(std::move(unheard), "h", a_while()), Error);
  } else {
    const bool is_known = caller.resume_as_caller(std::move(calling), "h", a_while());
    CHECK(is_known);
  }
}

std::byte byte_at(std::uint64_t offset) {
  return static_cast<std::byte>(offset * 2654435761 >> 13);
}

// Writes and reads the sequence of byte_at() until `is_over`, and for as long as the peer wrote.
struct Talker {
  bool talk(const Talker& peer, const std::atomic<bool>& is_over, unsigned seed) {
    std::minstd_rand random(seed);
    std::vector<std::byte> bytes;
    std::uint64_t read = 0;
    while (!has_stopped || !socket.flush() || !peer.has_stopped || read < peer.written) {
      socket.catch_up({Deadline::after(0s)});
      bytes.resize(1 + random() % (random() % 2 == 0 ? 100 : 200'000));
      if (is_over) has_stopped = true;
      if (!has_stopped && socket.flush()) {
        for (std::byte& byte : bytes) byte = byte_at(written++);
        socket.append(bytes);
      }
      // Reading less than is written keeps the connections full.
      bytes.resize(socket.read(std::span(bytes).first(1 + bytes.size() / 2)));
      for (const std::byte byte : bytes) {
        if (byte != byte_at(read++)) return false;
      }
    }
    return read > 0;
  }

  ResumableSocket socket{30s};
  std::uint64_t written = 0;
  std::atomic<bool> has_stopped = false;
};

TEST_CASE("no byte is lost or repeated when full connections are replaced, or attempts fail") {
  Talker caller;
  Talker callee;
  std::atomic<bool> is_over = false;
  auto one = std::async(std::launch::async, [&] { return caller.talk(callee, is_over, 1); });
  auto other = std::async(std::launch::async, [&] { return callee.talk(caller, is_over, 2); });
  for (std::uint64_t attempt = 1; attempt <= 30; ++attempt) {
    resume(caller.socket, callee.socket, attempt, attempt % 5 == 2 || attempt % 5 == 3);
    std::this_thread::sleep_for(attempt % 3 * 5ms);
  }
  is_over = true;
  CHECK(one.get());
  CHECK(other.get());
}

std::string read_text(ResumableSocket& socket, std::size_t size) {
  std::string text(size, '\0');
  for (std::size_t got = 0; got < size && !socket.has_ended(); std::this_thread::sleep_for(1ms)) {
    got += socket.read(std::as_writable_bytes(std::span(text)).subspan(got));
  }
  return text;
}

void write_text(ResumableSocket& socket, std::string_view text) {
  socket.append(std::as_bytes(std::span(text)));
  while (!socket.flush()) std::this_thread::sleep_for(1ms);
}

TEST_CASE("an attempt that arrives after a later one is ignored") {
  ResumableSocket caller(30s);
  ResumableSocket callee(30s);
  resume(caller, callee, 2, false);
  callee.resume_as_callee(tcp_pair().second, 1);
  callee.catch_up(a_while());
  write_text(caller, "still here");
  CHECK(read_text(callee, 10) == "still here");
}

TEST_CASE("a caller whose callee has closed the stream reads its last bytes, and then the end") {
  ResumableSocket caller(30s);
  ResumableSocket callee(30s);
  resume(caller, callee, 1, false);
  callee.catch_up(a_while());
  write_text(callee, "farewell");
  callee.close([] { return true; });
  auto [calling, called] = tcp_pair();
  ResumableSocket::refuse(called);
  const bool is_known = caller.resume_as_caller(std::move(calling), "h", a_while());
  CHECK_FALSE(is_known);
  CHECK(read_text(caller, 9) == std::string("farewell") + '\0');
}

TEST_CASE("streams find each other by name, whichever end comes first") {
  Connector callee("127.0.0.1", 30s, Log());
  Connector caller("127.0.0.1", 30s, Log());
  std::promise<std::string> unexpected;
  callee.on_unexpected([&](const std::string& name) { unexpected.set_value(name); });
  const Connector::Socket awaited = callee.accept("awaited");
  const Connector::Socket first = caller.dial(callee.listen(), "awaited");
  const Connector::Socket second = caller.dial(callee.listen(), "early");
  write_text(*first, "one");
  write_text(*second, "two");
  CHECK(unexpected.get_future().get() == "early");
  CHECK(read_text(*callee.accept("early"), 3) == "two");
  CHECK(read_text(*awaited, 3) == "one");
}

TEST_CASE("a stream counts as abandoned only once its caller has hung up without a word") {
  ResumableSocket caller(30s);
  ResumableSocket callee(30s);
  resume(caller, callee, 1, false);
  callee.catch_up(a_while());
  CHECK_FALSE(callee.is_abandoned());
  const bool says_something = GENERATE(true, false);
  if (says_something) write_text(caller, "x");
  CHECK(caller.close([] { return true; }));
  pollfd end = callee.poll_request(POLLRDHUP);
  REQUIRE(::poll(&end, 1, 60'000) == 1);
  CHECK(callee.is_abandoned() == !says_something);
}

TEST_CASE("a stream that cannot be connected fails with the host and the port") {
  Connector callee("127.0.0.1", 30s, Log());
  Connector stranger("127.0.0.1", 30s, Log());
  Connector caller("127.0.0.1", 30s, Log());
  const ReservedPort unheard = reserve_port();
  ConnectorAddress address = callee.listen();
  address.port = GENERATE(true, false) ? stranger.listen().port : unheard.port();
  CHECK_THROWS_WITH(read_text(*caller.dial(address, "lost"), 1),
                    Catch::Contains("127.0.0.1") && Catch::Contains(std::to_string(address.port)) &&
                        Catch::Contains("refused"));
}

}  // namespace
}  // namespace hvd
