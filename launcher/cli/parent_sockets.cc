#include "launcher/cli/parent_sockets.h"

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <utility>

#include "common/environment.h"
#include "common/error.h"
#include "launcher/agent/agent_main.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/event_loop.h"
#include "launcher/system/signals.h"
#include "net/blocking_io.h"
#include "net/dial.h"
#include "net/link_health.h"
#include "net/listener.h"
#include "net/tunnel.h"

namespace hvd::launcher {
namespace {

constexpr std::chrono::seconds kConnectLimit{30};
// A client that has stopped reading must not keep the parent from closing its server.
constexpr std::chrono::seconds kLastBytesLimit{2};
// A function may run for days without a message, and firewalls forget a connection after minutes.
constexpr std::chrono::seconds kKeepAliveTime{30};

Secret read_secret(bool are_arguments_valid) {
  const auto text = Environment::current().text("HOROVOD_RUN_SECRET");
  if (are_arguments_valid && text) return Secret(*text);
  throw Error(ErrorKind::kInvalidArgument, "this option is only for Roundel's Python package");
}

void carry(EventLoop& loop, EncryptedSocket connection, const Descriptor& parent, Task on_end) {
  auto [ours, parents] = open_socket_pair();
  probe_when_idle(connection.socket.get(), kKeepAliveTime);
  start_tunnel(loop.context(), std::move(connection), std::move(ours), std::move(on_end));
  send_descriptor(parent, parents.get());
}

}  // namespace

int listen_for_parent(const std::vector<std::string>& arguments) {
  const Secret secret = read_secret(arguments.size() == 1);
  ignore_signal(SIGPIPE);
  raise_descriptor_limit();
  const Descriptor parent(STDOUT_FILENO);
  const bool is_local = arguments[0] == Endpoint::loopback().host();
  Descriptor socket = (is_local ? Endpoint::loopback() : Endpoint::any()).listen();
  write_all(parent.get(), std::to_string(Endpoint::of(socket).port()));

  EventLoop loop;
  std::optional<AuthenticatingListener> listener;
  int open_count = 0;
  const auto stop_if_done = [&] {
    if (!listener && open_count == 0) loop.stop();
  };
  listener.emplace(loop.context(), std::move(socket), secret, Log(), [&](EncryptedSocket member) {
    try {
      carry(loop, std::move(member), parent, [&] {
        --open_count;
        stop_if_done();
      });
      ++open_count;
    } catch (const Error&) {
      // We are out of descriptors. The client sees its connection close, and dials again.
    }
  });
  Timer last_bytes(loop);
  Watch input(loop, Descriptor(STDIN_FILENO));
  input.when_readable([&] {
    listener.reset();
    last_bytes.set(Clock::now() + kLastBytesLimit, [&] { loop.stop(); });
    stop_if_done();
  });
  loop.run();
  return 0;
}

int connect_for_parent(const std::vector<std::string>& arguments) {
  const Secret secret = read_secret(arguments.size() == 2);
  // A scheduler signals every process of a job, and the parent may still want to report then.
  for (const int signal : kRelayedSignals) ignore_signal(signal);
  ignore_signal(SIGPIPE);
  const auto port = static_cast<std::uint16_t>(parse_integer(arguments[1]).value_or(0));
  Reached server =
      dial_encrypted(split_list(arguments[0]), port, secret, {Deadline::after(kConnectLimit)});
  EventLoop loop;
  const Descriptor parent(STDOUT_FILENO);
  carry(loop, std::move(server.connection), parent, [&] { loop.stop(); });
  loop.run();
  return 0;
}

}  // namespace hvd::launcher
