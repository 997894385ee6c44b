#include "rendezvous/timeline_collector.h"

#include <utility>

namespace hvd {
namespace {

// A rank that is stopped does not keep the others from starting or stopping a timeline.
constexpr std::chrono::seconds kGatherLimit{3};

}  // namespace

TimelineCollector::TimelineCollector(std::shared_ptr<TimelineWriter> writer, Send send, Post post)
    : writer_(std::move(writer)),
      send_(std::move(send)),
      post_(std::move(post)),
      told_{.is_on = writer_->is_on(), .marks_cycles = writer_->marks_cycles()} {}

void TimelineCollector::note_join(ConnectionId connection, const Join& join) {
  const bool is_in_subset = std::cmp_less(join.rank, join.members.size());
  sources_[connection] = {is_in_subset ? join.members[join.rank] : join.rank, join.host};
  if (told_.is_on) send_(connection, told_);
}

void TimelineCollector::note_gone(ConnectionId connection) {
  sources_.erase(connection);
  awaited_.erase(connection);
  proceed();
}

void TimelineCollector::receive(ConnectionId from, const ControlTimeline& control) {
  pending_.push_back({from, control});
  proceed();
}

void TimelineCollector::receive(ConnectionId from, const TimelineEvents& events) {
  const auto source = sources_.find(from);
  if (source == sources_.end()) return;
  writer_->add(source->second, events.batch);
  if (events.serial == serial_) awaited_.erase(from);
  proceed();
}

void TimelineCollector::advance(Clock::duration elapsed) {
  if (is_gathering_) {
    waited_ += elapsed;
    if (waited_ >= kGatherLimit) awaited_.clear();
    proceed();
  } else if (told_.is_on && !writer_->is_on()) {  // A write has failed.
    tell_all(false, false, 0);
  }
}

void TimelineCollector::tell_all(bool is_on, bool marks_cycles, std::uint64_t serial) {
  told_ = {is_on, marks_cycles};
  for (const auto& [connection, source] : sources_) {
    send_(connection, SetRecording{is_on, marks_cycles, serial});
    if (serial != 0) awaited_.insert(connection);
  }
}

void TimelineCollector::proceed() {
  while (!pending_.empty() && awaited_.empty()) {
    const TimelineRequest& request = pending_.front().control.request;
    if (!is_gathering_ && writer_->is_changed_by(request)) {
      is_gathering_ = true;
      waited_ = {};
      tell_all(request.action != TimelineRequest::Action::kStop, request.marks_cycles, ++serial_);
      continue;
    }
    is_gathering_ = false;
    const auto answer = [this, to = pending_.front().from,
                         key = pending_.front().control.answer_key] {
      if (sources_.contains(to)) send_(to, Value{key});
    };
    writer_->apply(request, [post = post_, answer] { post(answer); });
    pending_.pop_front();
  }
}

}  // namespace hvd
