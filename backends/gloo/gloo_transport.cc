#include "backends/gloo/gloo_transport.h"

#include <gloo/transport/tcp/context.h>
#include <gloo/transport/tcp/device.h>
#include <pthread.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <mutex>
#include <utility>

#include "common/error.h"
#include "common/thread.h"

namespace hvd {
namespace {

// Gloo's thread wakes every 10 ms, which in a virtual machine costs over 0.5% of a core. So its
// timeouts may be this late. Events still wake it at once.
constexpr std::chrono::nanoseconds kTimerSlack = std::chrono::milliseconds(200);
constexpr std::chrono::nanoseconds kFirstTick = std::chrono::microseconds(500);

// Each new pair listens at its device's address for a moment, and would take any caller. This is
// loopback's broadcast address: Linux lets TCP listen there, but lets nobody connect.
constexpr const char* kUnreachableAddress = "127.255.255.255";

std::shared_ptr<gloo::transport::Device> create_device(const std::string& fallback_address) {
  namespace tcp = gloo::transport::tcp;
  try {
    return tcp::CreateDevice(kUnreachableAddress);
  } catch (const std::exception&) {
    return tcp::CreateDevice(fallback_address.c_str());
  }
}

}  // namespace

class GlooDevice::Ticker final : public gloo::transport::tcp::Handler {
 public:
  int descriptor() const { return timer_.get(); }

  void restart() {
    const std::scoped_lock lock(mutex_);
    tick_after(kFirstTick);
  }

  // Tick less and less often, or on a crowded host the ticks would starve the threads that wait for
  // them.
  void handleEvents(int /*events*/) override {
    const std::scoped_lock lock(mutex_);
    std::uint64_t ticks = 0;
    if (::read(timer_.get(), &ticks, sizeof(ticks)) < 0) return;
    if (2 * delay_ < kTimerSlack) tick_after(2 * delay_);
  }

 private:
  void tick_after(std::chrono::nanoseconds delay) {
    delay_ = delay;
    const itimerspec setting{.it_value = {.tv_nsec = delay.count()}};
    ::timerfd_settime(timer_.get(), 0, &setting, nullptr);
  }

  std::mutex mutex_;
  std::chrono::nanoseconds delay_{};
  Descriptor timer_ = Descriptor::checked(
      ::timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC), "create a timer");
};

GlooDevice::GlooDevice(const std::string& address) : ticker_(std::make_unique<Ticker>()) {
  // The thread that the device starts inherits both of these.
  const SignalBlock block;
  const TimerSlack slack(kTimerSlack);
  device_ = std::static_pointer_cast<gloo::transport::tcp::Device>(create_device(address));
  device_->registerDescriptor(ticker_->descriptor(), EPOLLIN, ticker_.get());
}

GlooDevice::~GlooDevice() = default;

std::shared_ptr<gloo::transport::tcp::Context> GlooDevice::create_context(int rank, int size) {
  return std::make_shared<gloo::transport::tcp::Context>(device_, rank, size);
}

void GlooDevice::hurry() { ticker_->restart(); }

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
