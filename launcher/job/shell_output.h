// Reads the output of a remote shell. It finds the agent's greeting there, and keeps the end of the
// rest for error messages.
#pragma once

#include <functional>
#include <string>

#include "launcher/agent/contact.h"
#include "launcher/system/event_loop.h"

namespace hvd::launcher {

class ShellOutput {
 public:
  // Both handlers are optional, and may destroy this object.
  struct Handlers {
    // An agent sends nothing after its greeting until it gets an order, so no frame has been
    // consumed.
    std::function<void(const Hello& hello)> on_hello;
    std::function<void()> on_end;
  };

  ShellOutput(EventLoop& loop, Descriptor stream, Handlers handlers = {});

  bool has_ended() const { return has_ended_; }
  // The end of the output, including unread bytes and excluding the greeting.
  std::string last_words();
  Descriptor duplicate_stream() const;

 private:
  void on_readable();
  // Returns the greeting, if it has arrived.
  std::optional<Hello> read_some();

  Watch stream_;
  Handlers handlers_;
  std::string lines_;
  std::string unfinished_line_;
  bool has_ended_ = false;
};

}  // namespace hvd::launcher
