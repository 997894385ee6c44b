// The handshake and its keys, without sockets.
#include "net/handshake.h"

#include <catch2/catch.hpp>

#include "common/error.h"

namespace hvd {
namespace {

using Catch::Matchers::Contains;

// One end, with what it has sent and what it has yet to read.
struct Party {
  Handshake handshake;
  std::string unread;
  std::string sent;
  std::string error;

  void read() try {
    while (!unread.empty() && !handshake.is_done() && error.empty()) {
      const std::string bytes = unread.substr(0, handshake.wanted_bytes());
      unread.erase(0, bytes.size());
      handshake.receive(bytes);
    }
  } catch (const Error& refusal) {
    error = refusal.what();
  }

  // Returns whether it had anything to say.
  bool speak_to(Party& other) {
    const std::size_t start = sent.size();
    sent += handshake.take_output();
    other.unread += sent.substr(start);
    return sent.size() > start;
  }
};

Party caller_with(const Credentials& credentials, const std::string& address = "here") {
  return {Handshake(Tls::Role::kClient, credentials, address)};
}

Party listener_with(const Credentials& credentials) {
  return {Handshake(Tls::Role::kServer, credentials, "here")};
}

// Returns the number of round trips.
int converse(Party& caller, Party& listener) {
  int round_trips = 0;
  for (; caller.speak_to(listener); ++round_trips) {
    listener.read();
    listener.speak_to(caller);
    caller.read();
  }
  return round_trips;
}

TEST_CASE("the handshake takes two round trips, and reads nothing that follows it") {
  const Secret secret = Secret::generate();
  Party caller = caller_with(secret);
  Party listener = listener_with(secret);
  for (const std::string_view follows : {"", "in the clear"}) {
    caller.speak_to(listener);
    listener.unread += follows;
    listener.read();
    listener.speak_to(caller);
    caller.unread += follows;
    caller.read();
    CHECK(caller.handshake.is_done() == !follows.empty());
    CHECK(listener.handshake.is_done() == !follows.empty());
    CHECK(caller.unread == follows);
    CHECK(listener.unread == follows);
  }
  CHECK(caller.handshake.take_output().empty());
  CHECK(caller.sent.find("here") == std::string::npos);
}

TEST_CASE("after the handshake, text is encrypted and cannot be altered") {
  const Secret secret = Secret::generate();
  Party caller = caller_with(secret);
  Party listener = listener_with(secret);
  REQUIRE(converse(caller, listener) == 2);
  Tls sender = caller.handshake.take_tls();
  Tls receiver = listener.handshake.take_tls();
  sender.send("a planted token");
  std::string bytes = sender.take_output();
  CHECK(bytes.find("token") == std::string::npos);
  SECTION("as it was sent") {
    CHECK(receiver.receive(bytes) == "a planted token");
    CHECK_THROWS_WITH(receiver.receive(bytes), Contains("altered"));
  }
  SECTION("altered") {
    bytes[8] ^= 1;
    CHECK_THROWS_WITH(receiver.receive(bytes), Contains("altered"));
  }
}

TEST_CASE("a caller with another secret is refused, and told why") {
  Party caller = caller_with(Secret::generate());
  Party listener = listener_with(Secret::generate());
  converse(caller, listener);
  CHECK_THAT(caller.error, Contains("refused our secret"));
  CHECK_THAT(listener.error, Contains("does not know this job's secret"));
}

TEST_CASE("a listener cannot replace the secret by a certificate") {
  Party caller = caller_with(Secret::generate());
  Party listener = listener_with(PinnedKeys{KeyPair::generate(), ""});
  converse(caller, listener);
  CHECK_THAT(caller.error, Contains("does not know this job's secret"));
  CHECK_FALSE(listener.handshake.is_done());
}

TEST_CASE("a caller without a secret is refused") {
  Party caller = caller_with(PinnedKeys{KeyPair::generate(), ""});
  Party listener = listener_with(Secret::generate());
  converse(caller, listener);
  CHECK_THAT(listener.error, Contains("does not know this job's secret"));
}

TEST_CASE("with pinned keys, each end accepts only the key that it expects") {
  const KeyPair one = KeyPair::generate();
  const KeyPair other = KeyPair::generate();
  const KeyPair strangers = KeyPair::generate();
  const bool is_caller_genuine = GENERATE(true, false);
  const bool is_listener_genuine = GENERATE(true, false);
  Party caller = caller_with(PinnedKeys{is_caller_genuine ? one : strangers, other.fingerprint()});
  Party listener =
      listener_with(PinnedKeys{is_listener_genuine ? other : strangers, one.fingerprint()});
  converse(caller, listener);
  const bool should_pass = is_caller_genuine && is_listener_genuine;
  CHECK(caller.handshake.is_done() == should_pass);
  CHECK(listener.handshake.is_done() == should_pass);
  if (!should_pass) CHECK_THAT(caller.error + listener.error, Contains("the expected key"));
}

TEST_CASE("a recording is of no use in another handshake") {
  const Secret secret = Secret::generate();
  Party caller = caller_with(secret);
  Party listener = listener_with(secret);
  converse(caller, listener);
  Party next = GENERATE(true, false) ? listener_with(secret) : caller_with(secret);
  next.unread = GENERATE(true, false) ? caller.sent : listener.sent;
  next.read();
  CHECK_FALSE(next.handshake.is_done());
  CHECK_FALSE(next.error.empty());
}

TEST_CASE("a caller that has dialled another address is refused, and both ends say so") {
  const Secret secret = Secret::generate();
  Party caller = caller_with(secret, "there");
  Party listener = listener_with(secret);
  converse(caller, listener);
  CHECK_THAT(caller.error, Contains("'there' arrived at 'here'"));
  CHECK(listener.error == caller.error);
}

TEST_CASE("a greeting is checked as soon as its first bytes arrive") {
  Party listener = listener_with(Secret::generate());
  CHECK(listener.handshake.take_output() == make_greeting());
  SECTION("another protocol") {
    CHECK_THROWS_WITH(listener.handshake.receive("G"), Contains("does not speak"));
  }
  SECTION("another version") {
    CHECK_THROWS_WITH(listener.handshake.receive("HVD!c"), Contains("protocol version 99"));
  }
  SECTION("a record that is too long") {
    listener.handshake.receive(make_greeting());
    CHECK_THROWS_WITH(listener.handshake.receive("\x16\x03\x03\x3f\xff"), Contains("too long"));
  }
}

TEST_CASE("two key pairs agree on a secret, whose mask only they can take off") {
  const KeyPair one = KeyPair::generate();
  const KeyPair other = KeyPair::generate();
  const std::string masked = one.agree_with(other.public_key()).mask("the job's secret");
  CHECK(masked.find("secret") == std::string::npos);
  CHECK(other.agree_with(one.public_key()).mask(masked) == "the job's secret");
  CHECK(KeyPair::generate().agree_with(one.public_key()).mask(masked) != "the job's secret");
  CHECK_THROWS_WITH(one.agree_with("no key"), Contains("cannot agree"));
}

}  // namespace
}  // namespace hvd
