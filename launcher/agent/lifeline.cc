#include "launcher/agent/lifeline.h"

#include <string>
#include <utility>

#include "launcher/system/descriptors.h"
#include "rendezvous/frame.h"
#include "rendezvous/health/link_health.h"
#include "rendezvous/health/silences.h"
#include "rendezvous/messages.h"

namespace hvd::launcher {

// The agent waits a little longer than the limit, so that the ranks raise their errors before it
// kills them.
Lifeline::Lifeline(EventLoop& loop, Descriptor socket, int host, std::chrono::seconds silence_limit,
                   Task on_loss)
    : socket_(std::move(socket)),
      silence_limit_(silence_limit),
      vigil_(loop.context(), silence_limit + kHeartbeatPeriod, [this, lose = std::move(on_loss)] {
        if (is_broken()) lose();
      }) {
  keep_probing(socket_.get(), silence_limit);
  std::string frame;
  append_frame(frame, encode(Attend{host, static_cast<int>(silence_limit.count())}));
  write_all(socket_.get(), frame);
}

bool Lifeline::is_broken() const {
  return is_closed_by_peer(socket_.get()) || unanswered_for(socket_.get()) >= silence_limit_;
}

}  // namespace hvd::launcher
