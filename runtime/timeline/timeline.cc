#include "runtime/timeline/timeline.h"

#include <utility>

namespace hvd {

Timeline::Timeline(std::shared_ptr<TimelineWriter> writer) : writer_(std::move(writer)) {
  own_buffer_.set_recording(writer_->is_on(), writer_->marks_cycles());
}

void Timeline::control(const TimelineRequest& request) {
  if (!is_first_rank()) return;
  if (session_ != nullptr) return session_->control_timeline(request);
  writer_->apply(request);
  writer_->flush();
  own_buffer_.set_recording(writer_->is_on(), writer_->marks_cycles());
}

void Timeline::add(const TimelineEvent& event) {
  buffer_->add(event);
  if (writer_) writer_->add({.host = "localhost"}, own_buffer_.take(0, 1));
}

}  // namespace hvd
