// One rank's end of the timeline. Its events go to the rendezvous server, or in a process without a
// job straight to a writer.
#pragma once

#include <memory>

#include "rendezvous/session.h"
#include "rendezvous/timeline/writer.h"

namespace hvd {

// Any thread may call it.
class Timeline {
 public:
  // The session must outlive it.
  explicit Timeline(Session& session) : session_(&session), buffer_(&session.timeline()) {}
  explicit Timeline(std::shared_ptr<TimelineWriter> writer);

  bool is_on() const { return buffer_->is_on(); }
  bool marks_cycles() const { return buffer_->marks_cycles(); }
  bool is_first_rank() const { return session_ == nullptr || session_->welcome().rank == 0; }

  // Only rank 0's requests count. It blocks until the file is opened, closed or up to date.
  void control(const TimelineRequest& request);
  void add(const TimelineEvent& event);

 private:
  Session* session_ = nullptr;
  std::shared_ptr<TimelineWriter> writer_;
  TimelineBuffer own_buffer_;
  TimelineBuffer* buffer_ = &own_buffer_;
};

}  // namespace hvd
