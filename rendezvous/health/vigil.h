// Reports a timeout when the server's pings stop arriving.
#pragma once

#include <functional>
#include <memory>

#include "common/deadline.h"

namespace asio {
class io_context;
}

namespace hvd {

// Use it only on the thread that runs `loop`. Time in which this process is suspended does not
// count.
class Vigil {
 public:
  // After `limit`, calls `on_silence` four times a second until hear(). That may destroy this
  // object.
  Vigil(asio::io_context& loop, Clock::duration limit, std::function<void()> on_silence);
  Vigil(const Vigil&) = delete;
  Vigil& operator=(const Vigil&) = delete;
  ~Vigil();

  void hear();

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace hvd
