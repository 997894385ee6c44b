// Frames, messages and the handshake, without sockets.
#include <catch2/catch.hpp>

#include "net/frame.h"
#include "net/handshake.h"
#include "rendezvous/messages.h"
#include "support/local_job.h"

namespace hvd::testing {
namespace {

using Catch::Matchers::Contains;
using namespace std::string_literals;

TEST_CASE("a frame is a little-endian length and its payload") {
  std::string stream;
  append_frame(stream, std::string(258, 'x'));
  CHECK(stream == "\x02\x01\0\0"s + std::string(258, 'x'));
}

TEST_CASE("frames come out whole however the stream is cut") {
  const std::vector<std::string> sent{"one", "", std::string(300, '\0'), "\xff"};
  std::string stream;
  for (const std::string& frame : sent) append_frame(stream, frame);
  const std::size_t piece = GENERATE(1, 3, 7, 1000);

  FrameDecoder decoder(300);
  std::vector<std::string> received;
  for (std::size_t done = 0; done < stream.size(); done += piece) {
    decoder.feed(stream.substr(done, piece));
    while (const auto frame = decoder.next()) received.emplace_back(*frame);
  }
  CHECK(received == sent);
}

TEST_CASE("an oversized frame is refused by its length alone") {
  FrameDecoder decoder(300);
  decoder.feed(GENERATE("\x2d\x01\0\0"s, "\xff\xff\xff\xff"s));
  CHECK(error_of([&] { decoder.next(); }).kind() == ErrorKind::kProtocol);
}

TEST_CASE("messages survive their encoding") {
  const auto join = std::get<Join>(decode_rank_message(encode(Join{300, 301, "node", "a\0b"s})));
  CHECK(std::tie(join.rank, join.size, join.host, join.shared_settings) ==
        std::tuple(300, 301, "node", "a\0b"s));

  const Welcome sent{1ULL << 40, {"a", "b"}, {0, 0, 1}};
  const auto welcome = std::get<Welcome>(decode_server_message(encode(sent)));
  CHECK(welcome.generation == sent.generation);
  CHECK(welcome.host_names == sent.host_names);
  CHECK(welcome.host_of_rank == sent.host_of_rank);
}

TEST_CASE("a negative rank does not decode") {
  const auto decode = [] { decode_rank_message(encode(Join{.rank = -1})); };
  CHECK(error_of(decode).kind() == ErrorKind::kProtocol);
}

TEST_CASE("a signature is HMAC-SHA-256") {
  // Test case 2 of RFC 4231.
  const std::string signature = Secret("Jefe").sign("what do ya want for nothing?");
  CHECK(signature ==
        "\x5b\xdc\xc1\x46\xbf\x60\x75\x4e\x6a\x04\x24\x26\x08\x95\x75\xc7"
        "\x5a\x00\x3f\x08\x9d\x27\x39\x83\x9d\xec\x58\xb9\x64\xec\x38\x43"s);
  CHECK_FALSE(Secret("Jefe").has_signed("what do ya want for nothing?", signature.substr(0, 31)));
}

TEST_CASE("the handshake proves the secret to both ends, and to nobody else") {
  const Secret secret = Secret::generate();
  const Secret other = Secret::generate();
  const std::string greeting = make_greeting();
  const std::string answer = make_answer(secret, greeting);
  const std::string acceptance = make_acceptance(secret, greeting, answer);
  REQUIRE(greeting.size() == kGreetingBytes);
  REQUIRE(answer.size() == kAnswerBytes);
  REQUIRE(acceptance.size() == kVerdictBytes);

  SECTION("the right secret passes") {
    CHECK(is_valid_answer(secret, greeting, answer));
    CHECK_NOTHROW(check_verdict(secret, greeting, answer, acceptance));
  }
  SECTION("another secret does not") {
    CHECK_FALSE(is_valid_answer(other, greeting, answer));
    CHECK_THROWS_WITH(check_verdict(other, greeting, answer, acceptance),
                      Contains("does not know"));
  }
  SECTION("a recording is of no use in another handshake") {
    CHECK_FALSE(is_valid_answer(secret, make_greeting(), answer));
    CHECK_THROWS(check_verdict(secret, greeting, make_answer(secret, greeting), acceptance));
  }
  SECTION("the caller's own signature is not a valid acceptance") {
    CHECK_THROWS(check_verdict(secret, greeting, answer, answer.substr(kGreetingBytes)));
  }
  SECTION("every byte of the answer counts") {
    for (std::size_t index = 0; index < answer.size(); ++index) {
      std::string changed = answer;
      changed[index] ^= 1;
      REQUIRE_FALSE(is_valid_answer(secret, greeting, changed));
    }
  }
}

TEST_CASE("a greeting is checked as soon as its first bytes arrive") {
  std::string greeting = make_greeting();
  for (std::size_t size = 0; size <= greeting.size(); ++size) {
    REQUIRE_NOTHROW(check_greeting(greeting.substr(0, size)));
  }
  CHECK_THROWS_WITH(check_greeting("G"), Contains("does not speak"));
  greeting[4] = 99;
  CHECK_THROWS_WITH(check_greeting(greeting.substr(0, 5)), Contains("protocol version 99"));
}

}  // namespace
}  // namespace hvd::testing
