// Matches the messages from one peer with this rank's receives. It is a state machine without I/O.
//
// They match by tag, and then in order. A match takes constant time, however many are waiting.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "backends/point_to_point/request.h"

namespace hvd {

using Requests = std::list<std::unique_ptr<Request>>;

class ReceiveQueue {
 public:
  // Removes and returns the oldest receive with this tag, or null.
  std::unique_ptr<Request> claim_receive(const std::string& tag);
  // Removes and returns the oldest buffered message with this tag, if any.
  std::optional<BufferedMessage> claim_message(const std::string& tag);

  // These return what the two above would remove, or null.
  const Request* oldest_receive(const std::string& tag) const;
  const BufferedMessage* oldest_message(const std::string& tag) const;

  void keep(std::unique_ptr<Request> receive);
  void keep(BufferedMessage message);

  std::size_t buffered_bytes() const { return buffered_bytes_; }
  // Oldest first.
  const Requests& receives() const { return receives_; }
  Requests take_receives();
  void drop_messages();

 private:
  // No list is empty.
  template <typename Item>
  using ByTag = std::unordered_map<std::string, std::list<Item>>;

  Requests receives_;
  ByTag<Requests::iterator> receives_by_tag_;
  ByTag<BufferedMessage> messages_;
  std::size_t buffered_bytes_ = 0;
};

}  // namespace hvd
