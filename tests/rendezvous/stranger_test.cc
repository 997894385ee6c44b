// Tests clients that are not members of the job, and servers of other jobs. All are on loopback.
#include <poll.h>

#include <catch2/catch.hpp>
#include <csignal>

#include "net/blocking_io.h"
#include "net/dial.h"
#include "net/handshake.h"
#include "net/listener.h"
#include "raw_client.h"
#include "support/local_job.h"

namespace hvd::testing {
namespace {

using Catch::Matchers::Contains;

// The timeout is generous, since it only has to distinguish slow from hung.
WaitLimit a_while() { return {Deadline::after(std::chrono::seconds(20))}; }

void write(const Descriptor& socket, std::string_view bytes) {
  await_socket(socket, POLLOUT, a_while());
  ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

// Returns fewer bytes if the peer disconnects first, and throws if the read times out.
std::string read(const Descriptor& socket, std::size_t size) {
  std::string bytes;
  while (bytes.size() < size) {
    await_socket(socket, POLLIN, a_while());
    char byte = 0;
    if (::recv(socket.get(), &byte, 1, 0) <= 0) break;
    bytes += byte;
  }
  return bytes;
}

std::string read_to_end(const Descriptor& socket) { return read(socket, std::string::npos); }

class RunningJob {
 protected:
  RunningJob() {
    run_ranks(2, [&](int rank) {
      sessions_.at(rank) = std::make_unique<Session>(address(), Join{rank, 2, "n"}, WaitLimit{});
    });
  }

  RendezvousAddress address() const { return job_.address(); }
  Endpoint endpoint() const { return Endpoint::resolve(address().host, address().port)[0]; }

  // Connects, and leaves the server's greeting unread.
  Descriptor connect() const {
    const Endpoint server = endpoint();
    Descriptor socket = server.open_socket();
    const bool is_connected = ::connect(socket.get(), server.address(), server.length()) == 0;
    REQUIRE((is_connected || errno == EINPROGRESS));
    return socket;
  }

  void check_undisturbed() {
    const std::string key = random_text(8);
    sessions_[0]->put(key, "value");
    CHECK(sessions_[1]->get(key, nullptr) == "value");
    // The server answers in order, so a failure of the job would have arrived before that value.
    bool has_ended = false;
    sessions_[1]->watch([&](const GenerationEnd&) { has_ended = true; }).reset();
    CHECK_FALSE(has_ended);
  }

 private:
  LocalJob job_{2};
  std::array<std::unique_ptr<Session>, 2> sessions_;
};

TEST_CASE_METHOD(RunningJob, "a wrong secret is refused, and the caller is told why") {
  RendezvousAddress stale = address();
  stale.secret = Secret::generate();
  const Error error = error_of([&] { const Session session(stale, {0, 2, "n"}, a_while()); });
  CHECK(error.kind() == ErrorKind::kJobFailed);
  CHECK_THAT(error.what(), Contains("127.0.0.1") && Contains("HOROVOD_SECRET"));
  check_undisturbed();
}

TEST_CASE_METHOD(RunningJob, "another protocol or version gets only the greeting") {
  const Descriptor socket = connect();
  std::string words = Handshake(Tls::Role::kClient, address().secret, "").take_output();
  SECTION("another version") { words[4] = kProtocolVersion + 1; }
  SECTION("HTTP") { words = "GET / HTTP/1.1\r\n\r\n"; }
  SECTION("much garbage") { words = random_text(10000); }
  write(socket, words);
  CHECK(read_to_end(socket) == make_greeting());
  check_undisturbed();
}

TEST_CASE_METHOD(RunningJob, "a caller that knows the secret is dropped for a bad frame") {
  REQUIRE(std::signal(SIGPIPE, SIG_IGN) != SIG_ERR);
  RawClient client(address());
  SECTION("oversized") { client.send(std::string(2 * kMaxRendezvousFrame, 'x')); }
  SECTION("empty") { client.send(""); }
  SECTION("malformed") { client.send("\x7f garbage"); }
  SECTION("out of turn") { client.send(encode(Put{"key", "value"})); }
  CHECK(client.is_dropped());
  check_undisturbed();
}

TEST_CASE_METHOD(RunningJob, "silent and stalled callers are dropped, and delay nobody meanwhile") {
  const Descriptor silent = connect();
  const Descriptor stalled = connect();
  write(stalled, make_greeting());
  check_undisturbed();
  CHECK_NOTHROW(RawClient(address()));
  CHECK(read_to_end(silent).size() == kGreetingBytes);
  CHECK(read_to_end(stalled).size() == kGreetingBytes);
  check_undisturbed();
}

TEST_CASE_METHOD(RunningJob, "a crowd of silent callers cannot keep a member out") {
  std::vector<Descriptor> crowd(AuthenticatingListener::kMaxHandshakes + 20);
  for (Descriptor& socket : crowd) socket = connect();
  CHECK_NOTHROW(RawClient(address()));
  CHECK(read_to_end(crowd.front()).size() == kGreetingBytes);
  check_undisturbed();
}

// Lets a rank join a server that runs `serve` for each connection, and returns the rank's error.
Error join_impostor(int connections, const WaitLimit& wait_limit,
                    const std::function<void(const Descriptor&)>& serve) {
  const Descriptor listener = Endpoint::loopback().listen();
  const RendezvousAddress address{"127.0.0.1", Endpoint::of(listener).port(), Secret::generate()};
  std::optional<Error> error;
  run_ranks(2, [&](int role) {
    if (role == 0) {
      error = error_of([&] { const Session session(address, {0, 1, "n"}, wait_limit); });
      return;
    }
    for (int count = 0; count < connections; ++count) {
      await_socket(listener, POLLIN, a_while());
      serve(Descriptor::checked(::accept(listener.get(), nullptr, nullptr), "accept"));
    }
  });
  return error.value();
}

// It shows a certificate, as any TLS server can.
void accept_without_the_secret(const Descriptor& socket) {
  Handshake handshake(Tls::Role::kServer, PinnedKeys{KeyPair::generate(), ""}, "");
  error_of([&] {
    while (!handshake.is_done() && advance_handshake(handshake, socket.get())) {
      await_socket(socket, POLLIN, a_while());
    }
  });
  expect(read_to_end(socket).empty(), "the rank spoke to an impostor");
}

TEST_CASE("a server that does not know the secret is refused, and told nothing") {
  const Error error = join_impostor(1, a_while(), accept_without_the_secret);
  CHECK(error.kind() == ErrorKind::kJobFailed);
  CHECK_THAT(error.what(), Contains("does not know this job's secret"));
}

TEST_CASE("a server of another protocol or version is left, and the error says which") {
  std::string greeting = make_greeting();
  std::string cause;
  SECTION("another version") {
    greeting[4] = 99;
    cause = "protocol version 99";
  }
  SECTION("another server's banner") {
    greeting = "SSH-2.0-Other\r\n";
    cause = "does not speak Roundel's protocol";
  }
  const Error error = join_impostor(1, a_while(), [&](const Descriptor& socket) {
    write(socket, greeting);
    read_to_end(socket);
  });
  CHECK_THAT(error.what(), Contains(cause));
}

TEST_CASE("a rank reconnects when the server disconnects during the handshake") {
  int calls = 0;
  const Error error = join_impostor(3, a_while(), [&](const Descriptor& socket) {
    if (++calls == 2) write(socket, make_greeting());
    if (calls == 3) accept_without_the_secret(socket);
  });
  CHECK_THAT(error.what(), Contains("does not know this job's secret"));
}

TEST_CASE("a silent server is given up at the deadline") {
  const WaitLimit brief{Deadline::after(std::chrono::milliseconds(50))};
  CHECK_THAT(join_impostor(0, brief, nullptr).what(), Contains("did not answer in time"));
}

}  // namespace
}  // namespace hvd::testing
