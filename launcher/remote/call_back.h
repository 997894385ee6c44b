// Takes the call of an agent whose remote shell relays no input. agent/contact.h is its other side.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launcher/system/event_loop.h"
#include "rendezvous/gate.h"

namespace hvd::launcher {

// Both ends prove a secret that serves for this one call, and is never in any arguments.
class CallBack {
 public:
  // `on_call` gets the socket, and may destroy this object.
  CallBack(EventLoop& loop, std::vector<std::string> addresses,
           std::function<void(Descriptor socket)> on_call);
  CallBack(const CallBack&) = delete;
  CallBack& operator=(const CallBack&) = delete;
  ~CallBack();

  // For an agent that cannot be heard either: leaves it a secret in a file that only the user can
  // read, under the home directory.
  void leave_secret_in_file();
  // For an agent that has told us a secret of its own. Its call waits until then.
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
