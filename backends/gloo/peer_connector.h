// Makes authenticated TCP connections between the members of a group, in which each end knows the
// other's index.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string>

#include "backends/interface/group.h"
#include "common/descriptor.h"
#include "net/listener.h"

namespace hvd {

// Accepts the members' connections on a background thread, so that they need not wait for its
// owner.
class PeerConnector {
 public:
  struct Call {
    int member = 0;
    Descriptor socket;
  };

  explicit PeerConnector(const Group& group);

  // The address to pass to connect_to_member().
  const std::string& address() const { return address_; }

  // Waits for the next member to connect. `check` throws to interrupt the wait.
  Call accept_member(const InterruptCheck& check);

 private:
  void admit(Descriptor socket);
  Descriptor await_socket_of_member(const InterruptCheck& check);

  std::mutex mutex_;
  std::condition_variable admitted_;
  std::deque<Descriptor> sockets_;
  BackgroundListener listener_;
  std::string address_;
};

// Connects to the PeerConnector of `member`, which must answer within the group's silence limit.
Descriptor connect_to_member(const Group& group, int member, const std::string& address,
                             const InterruptCheck& check);

}  // namespace hvd
