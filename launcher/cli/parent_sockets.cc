#include "launcher/cli/parent_sockets.h"

#include <unistd.h>

#include <chrono>
#include <cstdint>

#include "common/environment.h"
#include "common/error.h"
#include "launcher/system/descriptors.h"
#include "net/blocking_io.h"
#include "net/dial.h"
#include "net/listener.h"

namespace hvd::launcher {
namespace {

constexpr std::chrono::seconds kConnectLimit{30};

Secret read_secret(bool are_arguments_valid) {
  const auto text = Environment::current().text("HOROVOD_RUN_SECRET");
  if (are_arguments_valid && text) return Secret(*text);
  throw Error(ErrorKind::kInvalidArgument, "this option is only for Roundel's Python package");
}

}  // namespace

int listen_for_parent(const std::vector<std::string>& arguments) {
  const Secret secret = read_secret(arguments.size() == 1);
  const Descriptor parent(STDOUT_FILENO);
  const bool is_local = arguments[0] == Endpoint::loopback().host();
  const BackgroundListener listener(
      "hvd-run-listen", is_local ? Endpoint::loopback() : Endpoint::any(), secret, Log(),
      [&](const Descriptor& socket) { send_descriptor(parent, socket.get()); });
  write_all(parent.get(), std::to_string(listener.port()));
  read_to_end(Descriptor(STDIN_FILENO));
  return 0;
}

int connect_for_parent(const std::vector<std::string>& arguments) {
  const Secret secret = read_secret(arguments.size() == 2);
  const auto port = static_cast<std::uint16_t>(parse_integer(arguments[1]).value_or(0));
  const Reached server =
      dial_first(split_list(arguments[0]), port, secret, {Deadline::after(kConnectLimit)});
  send_descriptor(Descriptor(STDOUT_FILENO), server.socket.get());
  return 0;
}

}  // namespace hvd::launcher
