#include "backends/gloo/adopted_pair.h"

#include <unistd.h>

#include <mutex>
#include <utility>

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

void AdoptedPair::changeState(state next) noexcept {
  if (state_ == CONNECTED && next == CLOSED) observer_.on_closing(fd_);
  Pair::changeState(next);
}

}  // namespace hvd
