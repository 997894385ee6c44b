// The server's part of the timeline: it tells the ranks when to record, and passes their events to
// the writer. So the timeline needs no shared file system, and outlasts any rank.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>

#include "rendezvous/events.h"
#include "rendezvous/timeline/writer.h"

namespace hvd {

class TimelineCollector {
 public:
  using Send = std::function<void(ConnectionId to, const ServerMessage& message)>;
  // Called from any thread. It must run the task on the collector's, or never.
  using Post = std::function<void(std::function<void()> task)>;

  TimelineCollector(std::shared_ptr<TimelineWriter> writer, Send send, Post post);

  void note_join(ConnectionId connection, const Join& join);
  void note_gone(ConnectionId connection);
  void note_generation(int size) { writer_->mark_init(size); }

  void receive(ConnectionId from, const ControlTimeline& control);
  void receive(ConnectionId from, const TimelineEvents& events);
  void advance(Clock::duration elapsed);

 private:
  struct Pending {
    ConnectionId from = 0;
    ControlTimeline control;
  };

  void tell_all(bool is_on, bool marks_cycles, std::uint64_t serial);
  void proceed();

  std::shared_ptr<TimelineWriter> writer_;
  Send send_;
  Post post_;
  std::map<ConnectionId, TimelineSource> sources_;  // The ranks that have joined, and not left.
  SetRecording told_;

  // Before a file is opened or closed, every rank hands in what it has.
  std::deque<Pending> pending_;
  bool is_gathering_ = false;  // For the first of `pending_`.
  std::uint64_t serial_ = 0;
  std::set<ConnectionId> awaited_;
  Clock::duration waited_{};
};

}  // namespace hvd
