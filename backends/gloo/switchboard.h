// Makes authenticated TCP connections between the members of a group, in which each end knows the
// other's index.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "backends/group.h"
#include "common/descriptor.h"
#include "rendezvous/gate.h"

namespace hvd {

// Accepts the members' connections on a background thread, so that they need not wait for its
// owner.
class Switchboard {
 public:
  struct Call {
    int member = 0;
    Descriptor socket;
  };

  explicit Switchboard(const Group& group);
  Switchboard(const Switchboard&) = delete;
  Switchboard& operator=(const Switchboard&) = delete;
  ~Switchboard();

  // The address to pass to connect_to_member().
  const std::string& address() const { return address_; }

  // Waits for the next member to connect. `check` throws to interrupt the wait.
  Call await_call(const InterruptCheck& check);

 private:
  Descriptor listen(const std::string& host);
  void admit(Descriptor socket);
  Descriptor await_socket_of_member(const InterruptCheck& check);

  std::string address_;
  std::mutex mutex_;
  std::condition_variable admitted_;
  std::deque<Descriptor> sockets_;
  std::unique_ptr<asio::io_context> loop_;
  Gate gate_;
  std::thread thread_;
};

// Connects to the PeerConnector of `member`, which must answer within the group's silence limit.
Descriptor call_member(const Group& group, int member, const std::string& address,
                       const InterruptCheck& check);

}  // namespace hvd
