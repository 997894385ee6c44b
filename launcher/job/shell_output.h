// Reads what a remote shell prints: keeps the end of it for error messages, and finds the agent's
// hello in it.
#pragma once

#include <functional>
#include <string>

#include "launcher/agent/contact.h"
#include "launcher/system/event_loop.h"

namespace hvd::launcher {

class ShellOutput {
 public:
  // Both are optional, and may destroy this object.
  struct Handlers {
    // An agent says no more until it is answered, so nothing after its hello has been read.
    std::function<void(const Hello& hello)> on_hello;
    std::function<void()> on_end;
  };

  ShellOutput(EventLoop& loop, Descriptor stream, Handlers handlers = {});

  bool has_ended() const { return has_ended_; }
  // With what has arrived but was not read yet, and without any hello.
  std::string last_words();
  Descriptor duplicate_stream() const;

 private:
  void on_readable();
  // Returns the hello, if one came.
  std::optional<Hello> read_some();

  Watch stream_;
  Handlers handlers_;
  std::string lines_;
  std::string unfinished_line_;
  bool has_ended_ = false;
};

}  // namespace hvd::launcher
