// Notices that the regular questions of a watcher have stopped coming.
#pragma once

#include <functional>
#include <memory>

#include "common/deadline.h"

namespace asio {
class io_context;
}

namespace hvd {

// Belongs to the thread that runs `loop`. Time in which this process was suspended does not count.
class Vigil {
 public:
  // From `limit` on, `on_silence` runs four times a second, until hear(). It may destroy the vigil.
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
