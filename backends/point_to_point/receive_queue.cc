#include "backends/point_to_point/receive_queue.h"

#include <utility>

namespace hvd {
namespace {

template <typename Item>
std::optional<Item> take_oldest(std::unordered_map<std::string, std::list<Item>>& by_tag,
                                const std::string& tag) {
  const auto found = by_tag.find(tag);
  if (found == by_tag.end()) return std::nullopt;
  Item oldest = std::move(found->second.front());
  found->second.pop_front();
  if (found->second.empty()) by_tag.erase(found);
  return oldest;
}

}  // namespace

std::unique_ptr<Request> ReceiveQueue::claim_receive(const std::string& tag) {
  const auto place = take_oldest(receives_by_tag_, tag);
  if (!place) return nullptr;
  std::unique_ptr<Request> receive = std::move(**place);
  receives_.erase(*place);
  return receive;
}

std::optional<BufferedMessage> ReceiveQueue::claim_message(const std::string& tag) {
  std::optional<BufferedMessage> message = take_oldest(messages_, tag);
  if (message) buffered_bytes_ -= message->envelope.size;
  return message;
}

const Request* ReceiveQueue::oldest_receive(const std::string& tag) const {
  const auto found = receives_by_tag_.find(tag);
  return found == receives_by_tag_.end() ? nullptr : found->second.front()->get();
}

const BufferedMessage* ReceiveQueue::oldest_message(const std::string& tag) const {
  const auto found = messages_.find(tag);
  return found == messages_.end() ? nullptr : &found->second.front();
}

void ReceiveQueue::keep(std::unique_ptr<Request> receive) {
  auto& places = receives_by_tag_[receive->terms().envelope.tag];
  places.push_back(receives_.insert(receives_.end(), std::move(receive)));
}

void ReceiveQueue::keep(BufferedMessage message) {
  auto& messages = messages_[message.envelope.tag];
  buffered_bytes_ += messages.emplace_back(std::move(message)).envelope.size;
}

Requests ReceiveQueue::take_receives() {
  receives_by_tag_.clear();
  return std::exchange(receives_, {});
}

void ReceiveQueue::drop_messages() {
  messages_.clear();
  buffered_bytes_ = 0;
}

}  // namespace hvd
