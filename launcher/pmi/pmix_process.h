// The agent's end of the process that runs libpmix's server.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "launcher/agent/protocol.h"
#include "launcher/system/event_loop.h"
#include "rendezvous/channel.h"

namespace hvd::launcher {

class PmixProcess {
 public:
  // A new name for its `directory`, which it creates.
  static std::string choose_directory(const Environment& environment);

  // `on_report` gets what pmix_main.h describes. If the process ends, that is a Ready with an
  // error.
  PmixProcess(EventLoop& loop, const std::string& library, std::string directory,
              Environment environment, const MpiWorld& world, const HostLayout& host,
              const std::function<void(const Report&)>& on_report);
  PmixProcess(const PmixProcess&) = delete;
  PmixProcess& operator=(const PmixProcess&) = delete;
  // Gives it a moment to clean up after the ranks, and removes its directory.
  ~PmixProcess();

  void send(const Order& order) { channel_->send(encode(order)); }

 private:
  std::string directory_;
  Descriptor socket_;
  std::unique_ptr<Channel> channel_;
};

}  // namespace hvd::launcher
