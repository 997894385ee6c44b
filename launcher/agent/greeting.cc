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
#include "net/frame.h"
#include "net/handshake.h"

namespace hvd::launcher {
namespace {

constexpr std::string_view kHelloMark = "hvd-agent-hello";
// A stdin that is not relayed is usually at EOF at once. This limit is for one that stays open.
constexpr int kStdinProbeWaitMs = 1000;
// The limit is short, since an agent that is still connecting cannot see the launcher die. Linux
// resends a lost SYN after 1 and 3 seconds.
constexpr std::chrono::seconds kCallLimit{4};
constexpr std::string_view kCallMark = "calling";

void write_to_launcher(std::string_view bytes) {
  // If the launcher has closed the connection, the next read reports that.
  write_all(STDOUT_FILENO, bytes);
}

std::string hello_line(std::string_view fingerprint = "", std::string_view mark = "") {
  // A login script may have left its last line unfinished.
  return fmt::format("\n{} {} {} {}\n", kHelloMark, agent_version(), fingerprint, mark);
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

EncryptedSocket call(const std::string& addresses, const std::string& port,
                     const Credentials& credentials) {
  try {
    return dial_encrypted(split_list(addresses),
                          static_cast<std::uint16_t>(parse_integer(port).value_or(0)), credentials,
                          {Deadline::after(kCallLimit)})
        .connection;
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
  words >> hello.fingerprint >> mark;
  hello.calls_back = mark == kCallMark;
  return hello;
}

std::optional<Tls> contact_launcher(const std::vector<std::string>& arguments) {
  if (arguments.empty()) {
    write_to_launcher(hello_line());
    return std::nullopt;
  }
  const PinnedKeys keys{KeyPair::generate(), arguments[0]};
  if (arguments.size() < 3 || has_stdin()) {
    write_to_launcher(hello_line(keys.own.fingerprint()));
    return Tls(Tls::Role::kServer, keys);
  }
  const bool has_file = arguments.size() > 3;
  if (!has_file) write_to_launcher(hello_line(keys.own.fingerprint(), kCallMark));
  auto [socket, tls] =
      call(arguments[1], arguments[2], has_file ? Credentials(secret_in(arguments[3])) : keys);
  if (::dup2(socket.get(), STDIN_FILENO) < 0 || ::dup2(socket.get(), STDOUT_FILENO) < 0) {
    throw system_error("take over the connection to horovodrun");
  }
  // The launcher may not have seen our output, so the first frame repeats the greeting.
  std::string frame;
  append_frame(frame, hello_line());
  tls.send(frame);
  return std::move(tls);
}

}  // namespace hvd::launcher
