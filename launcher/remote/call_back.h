// Accepts the connection of an agent whose remote shell has no stdin. See agent/greeting.h.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launcher/system/event_loop.h"
#include "rendezvous/gate.h"

namespace hvd::launcher {

// Both ends authenticate with a secret that is used only for this connection, and is never an
// argument.
class CallBack {
 public:
  // `on_call` gets the socket, and may destroy this object.
  CallBack(EventLoop& loop, std::vector<std::string> addresses,
           std::function<void(Descriptor socket)> on_call);
  CallBack(const CallBack&) = delete;
  CallBack& operator=(const CallBack&) = delete;
  ~CallBack();

  // For an agent whose stdout is not relayed either: writes a secret to a file under the home
  // directory that only the user can read.
  void leave_secret_in_file();
  // For an agent that has sent its own secret in its greeting. Its connection is accepted only
  // after this.
  void expect(const Secret& secret);

  std::vector<std::string> agent_arguments() const;

 private:
  EventLoop* loop_;
  std::vector<std::string> addresses_;
  std::function<void(Descriptor)> on_call_;
  Descriptor listener_;
  std::uint16_t port_;
  std::string file_;
  std::optional<Gate> gate_;
};

}  // namespace hvd::launcher
