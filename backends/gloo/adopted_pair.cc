#include "backends/gloo/adopted_pair.h"

#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <mutex>
#include <utility>

#include "backends/gloo/prompt_thread.h"
#include "backends/gloo/timer_slack.h"
#include "common/error.h"

namespace hvd {

AdoptedPair::AdoptedPair(gloo::transport::tcp::Context& context,
                         gloo::transport::tcp::Device& device, int peer)
    : Pair(&context, &device, peer, gloo::kNoTimeout) {
  // The base class has begun to listen, at an address that GlooDevice chose to be out of reach.
  const std::scoped_lock lock(m_);
  if (state_ != LISTENING) throw Error(ErrorKind::kTransport, "a stranger reached Gloo's listener");
  // Gloo would wait for its thread before closing. A listener without events needs no such care.
  ::close(std::exchange(fd_, -1));
  state_ = INITIALIZING;
}

// Here and not in the base class, since Gloo's thread makes virtual calls until then.
AdoptedPair::~AdoptedPair() {
  const std::scoped_lock lock(m_);
  if (state_ != CLOSED) changeState(CLOSED);
}

void AdoptedPair::adopt(Descriptor socket, Observer observer) {
  const std::scoped_lock lock(m_);
  observer_ = std::move(observer);
  fd_ = socket.get();
  handleConnected();  // If it throws, the state is one in which Gloo leaves the descriptor alone.
  observer_.on_open(socket.release());
}

// Gloo's thread would spin until the lock is free. If it has preempted the holder, that takes a
// whole time slice. The wait has a limit, since a holder that closes the pair waits for this
// thread.
void AdoptedPair::handleEvents(int events) {
  ask_to_run_promptly();
  if (!m_.try_lock()) {
    constexpr std::chrono::nanoseconds kLimit = std::chrono::milliseconds(1);
    const TimerSlack slack(kLimit);
    const std::chrono::nanoseconds end =
        std::chrono::system_clock::now().time_since_epoch() + kLimit;
    const timespec until{end.count() / std::nano::den, end.count() % std::nano::den};
    if (::pthread_mutex_timedlock(m_.native_handle(), &until) != 0) return;
  }
  m_.unlock();
  Pair::handleEvents(events);
}

void AdoptedPair::changeState(state next) noexcept {
  if (state_ == CONNECTED && next == CLOSED) observer_.on_closing(fd_);
  Pair::changeState(next);
}

}  // namespace hvd
