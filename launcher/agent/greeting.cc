#include "launcher/agent/greeting.h"

#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <chrono>
#include <sstream>

#include "common/environment.h"
#include "common/error.h"
#include "common/version.h"
#include "launcher/system/descriptors.h"
#include "net/dial.h"
#include "net/handshake.h"

namespace hvd::launcher {
namespace {

constexpr std::string_view kHelloMark = "hvd-agent-hello";
// A stdin that is not relayed is usually at EOF at once. This limit is for one that stays open.
constexpr int kStdinProbeWaitMs = 1000;
// The limit is short, since an agent that is still connecting cannot see the launcher die. Linux
// resends a lost SYN after 1 and 3 seconds.
constexpr std::chrono::seconds kCallLimit{4};

void say_hello(std::string_view call_secret = "") {
  // A login script may have left its last line unfinished.
  const std::string line = fmt::format("\n{} {} {}\n", kHelloMark, agent_version(), call_secret);
  // If the launcher has closed the connection, the next read reports that.
  [[maybe_unused]] const ssize_t count = ::write(STDOUT_FILENO, line.data(), line.size());
}

bool has_stdin() {
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  char byte = 0;
  return ::poll(&input, 1, kStdinProbeWaitMs) > 0 && ::read(STDIN_FILENO, &byte, 1) == 1;
}

Secret secret_in(const std::string& file) {
  std::string text = read_file_or_nothing(file);
  if (text.empty()) {
    throw Error(ErrorKind::kSystem,
                fmt::format("the agent cannot read {}; the hosts must share that directory", file));
  }
  return Secret(std::move(text));
}

Descriptor call(const std::string& addresses, const std::string& port, const Secret& secret) {
  try {
    return dial_first(split_list(addresses),
                      static_cast<std::uint16_t>(parse_integer(port).value_or(0)), secret,
                      {Deadline::after(kCallLimit)})
        .socket;
  } catch (const Error& error) {
    throw Error(error.kind(), fmt::format("the agent cannot call back to {}", error.what()));
  }
}

}  // namespace

std::string agent_version() { return fmt::format("{}/{}", version(), int{kProtocolVersion}); }

std::optional<Hello> parse_hello(std::string_view line) {
  std::istringstream words{std::string(line)};
  std::string mark;
  Hello hello;
  if (!(words >> mark >> hello.version) || mark != kHelloMark) return std::nullopt;
  words >> hello.call_secret;
  return hello;
}

void contact_launcher(const std::vector<std::string>& arguments) {
  if (arguments.size() >= 2 && !has_stdin()) {
    const bool has_file = arguments.size() > 2;
    const Secret secret = has_file ? secret_in(arguments[2]) : Secret::generate();
    if (!has_file) say_hello(secret.text());
    const Descriptor socket = call(arguments[0], arguments[1], secret);
    if (::dup2(socket.get(), STDIN_FILENO) < 0 || ::dup2(socket.get(), STDOUT_FILENO) < 0) {
      throw system_error("take over the connection to horovodrun");
    }
  }
  say_hello();
}

}  // namespace hvd::launcher
