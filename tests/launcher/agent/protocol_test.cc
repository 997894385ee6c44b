#include <catch2/catch.hpp>

#include "common/error.h"
#include "launcher/agent/protocol.h"

namespace hvd::launcher {
namespace {

using namespace std::string_literals;

order::Start sample_start() {
  return {.program = {.command = {"train", "", "a b\n\xff"},
                      .directory = "/my runs",
                      .variables = {{"A", "1=2"}, {"EMPTY", ""}},
                      .assigned = {{"B", "x"}},
                      .is_remote = true},
          .host = {"node1", {{300, 0, 1, 2}, {301, 1, 0, 1}}},
          .binding = Binding::kNuma};
}

TEST_CASE("a job reaches the agent unchanged") {
  const order::Start sent = sample_start();
  const auto received = std::get<order::Start>(decode_order(encode(sent)));
  CHECK(received.program == sent.program);
  CHECK(received.host == sent.host);
  CHECK(received.binding == sent.binding);
}

TEST_CASE("output and exits reach the launcher unchanged") {
  const auto output = std::get<report::Output>(
      decode_report(encode(report::Output{5, Stream::kStderr, "\0\r\xfe"s})));
  CHECK(output.worker == 5);
  CHECK(output.stream == Stream::kStderr);
  CHECK(output.bytes == "\0\r\xfe"s);

  const ExitStatus status{.code = 127, .signal = 9, .start_error = "missing"};
  CHECK(std::get<report::Exited>(decode_report(encode(report::Exited{1, status}))).status ==
        status);
}

TEST_CASE("a frame that is cut short, too long or of no known kind is refused") {
  const std::string frame = encode(sample_start());
  for (std::size_t length = 0; length < frame.size(); ++length) {
    CHECK_THROWS_AS(decode_order(frame.substr(0, length)), Error);
  }
  CHECK_THROWS_AS(decode_order(frame + "x"), Error);
  CHECK_THROWS_AS(decode_report("Welcome to node1"), Error);
  CHECK_THROWS_AS(decode_report(encode(report::Output{0, static_cast<Stream>(2), "x"})), Error);
}

}  // namespace
}  // namespace hvd::launcher
