#include "launcher/system/event_loop.h"

#include <mutex>
#include <utility>  // Asio 1.22 uses std::exchange without including this.

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>

namespace hvd::launcher {
namespace {

// Asio still delivers a completion that was queued before its source was destroyed.
auto while_alive(const std::shared_ptr<void>& owner, Task task) {
  return [alive = std::weak_ptr(owner), run = std::move(task)](const std::error_code& error) {
    if (error != asio::error::operation_aborted && !alive.expired()) run();
  };
}

}  // namespace

struct EventLoop::State {
  std::mutex mutex;  // Blocks posters while the context is being destroyed.
  std::unique_ptr<asio::io_context> context = std::make_unique<asio::io_context>(1);
};

EventLoop::EventLoop() : state_(std::make_shared<State>()) {}

EventLoop::~EventLoop() {
  const std::scoped_lock lock(state_->mutex);
  state_->context.reset();
}

void EventLoop::run() {
  const auto keep_running = asio::make_work_guard(context());
  context().run();
}

void EventLoop::stop() { context().stop(); }

EventLoop::Poster EventLoop::poster() const {
  return [state = state_](Task task) {
    const std::scoped_lock lock(state->mutex);
    if (state->context) asio::post(*state->context, std::move(task));
  };
}

asio::io_context& EventLoop::context() { return *state_->context; }

struct Timer::State {
  asio::steady_timer timer;
  std::shared_ptr<void> current_wait;
};

Timer::Timer(EventLoop& loop)
    : state_(std::make_shared<State>(State{asio::steady_timer(loop.context())})) {}

Timer::~Timer() = default;

void Timer::set(Clock::time_point time, Task task) {
  state_->current_wait = std::make_shared<bool>();
  state_->timer.expires_at(time);
  state_->timer.async_wait(while_alive(state_->current_wait, std::move(task)));
}

void Timer::cancel() {
  state_->current_wait.reset();
  state_->timer.cancel();
}

struct Watch::State : asio::posix::stream_descriptor {
  using asio::posix::stream_descriptor::stream_descriptor;
};

Watch::Watch(EventLoop& loop, Descriptor descriptor)
    : state_(std::make_shared<State>(loop.context(), descriptor.get())) {
  descriptor.release();
  state_->non_blocking(true);
}

Watch::~Watch() = default;

int Watch::fd() const { return state_->native_handle(); }

void Watch::when_readable(Task task) {
  state_->async_wait(State::wait_read, while_alive(state_, std::move(task)));
}

void Watch::when_writable(Task task) {
  state_->async_wait(State::wait_write, while_alive(state_, std::move(task)));
}

}  // namespace hvd::launcher
