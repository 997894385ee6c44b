// One rank of one job, from init to shutdown. It has no globals, so ranks can be threads.
#pragma once

#include <memory>
#include <optional>

#include "backends/group.h"
#include "rendezvous/session.h"
#include "runtime/engine.h"
#include "runtime/layout.h"
#include "runtime/settings.h"

namespace hvd {

class Runtime {
 public:
  // Blocks until every rank has joined and all are connected.
  explicit Runtime(const Settings& settings, const InterruptCheck& check = nullptr);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  const Layout& layout() const { return layout_; }
  // That of the process set of all ranks.
  Engine& engine() { return *engine_; }

  // Leaves the job. Other threads may be in calls of the engine, which then fail.
  void shut_down();

 private:
  void join(const Settings& settings, const InterruptCheck& check);
  void heed(const Ending& ending);

  Layout layout_;
  std::optional<Session> session_;
  std::optional<Engine> engine_;
  Session::Watch watch_;
};

}  // namespace hvd
