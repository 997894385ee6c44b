// Frames, messages and signatures, without sockets.
#include <catch2/catch.hpp>

#include "net/frame.h"
#include "net/secret.h"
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
}

}  // namespace
}  // namespace hvd::testing
