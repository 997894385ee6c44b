// Authenticated TCP connections between the members of a group, each of which knows who the other
// is.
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

// While it lives, a thread of its own answers members at once, however busy its owner is.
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

  // For call_member().
  const std::string& address() const { return address_; }

  // Waits for as long as `check` allows.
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

// Connects to the switchboard of `member`, which has the group's silence limit to answer.
Descriptor call_member(const Group& group, int member, const std::string& address,
                       const InterruptCheck& check);

}  // namespace hvd
