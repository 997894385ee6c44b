#include "backends/gloo/gloo_device.h"

#include <gloo/transport/tcp/context.h>
#include <gloo/transport/tcp/device.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <mutex>

#include "backends/gloo/timer_slack.h"
#include "common/descriptor.h"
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

}  // namespace hvd
