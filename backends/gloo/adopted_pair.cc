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
  // The base class is already listening, at an address that GlooDevice chose because nobody can
  // reach it.
  const std::scoped_lock lock(m_);
  if (state_ != LISTENING) throw Error(ErrorKind::kTransport, "a stranger reached Gloo's listener");
  // Gloo would wait for its thread before closing, which is not needed for a listener that has no
  // events.
  ::close(std::exchange(fd_, -1));
  state_ = INITIALIZING;
}

// This cannot be left to the base class's destructor, since Gloo's thread makes virtual calls until
// it is done.
AdoptedPair::~AdoptedPair() {
  const std::scoped_lock lock(m_);
  if (state_ != CLOSED) changeState(CLOSED);
}

void AdoptedPair::adopt(Descriptor socket, Observer observer) {
  const std::scoped_lock lock(m_);
  observer_ = std::move(observer);
  fd_ = socket.get();
  // If this throws, Gloo is in a state in which it does not close the descriptor.
  handleConnected();
  observer_.on_open(socket.release());
}

// Gloo's thread would spin until the lock is free, which takes a whole time slice if it has
// preempted the holder. So block instead, but with a timeout, since a holder that closes the pair
// waits for this thread.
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
