#include "runtime/api/process.h"

#include <fmt/core.h>
#include <pthread.h>

#include <cstdlib>
#include <utility>

#include "common/scope_exit.h"
#include "runtime/api/library_call.h"

namespace hvd {
namespace {

[[noreturn]] void throw_not_initialized() {
  throw Error(ErrorKind::kNotInitialized, "Horovod has not been initialized; call init() first");
}

}  // namespace

Process& Process::current() { return *instance(); }

// Never destroyed, since other threads may still call it while the process exits.
Process*& Process::instance() {
  static Process* process = [] {
    install_hooks();
    return new Process;
  }();
  return process;
}

// A child has none of its parent's threads, and must never speak for it. So it abandons the
// parent's state, with whatever locks were held, and starts with its own.
void Process::install_hooks() {
  ::pthread_atfork([] { current().mutex_.lock(); }, [] { current().mutex_.unlock(); },
                   [] {
                     const Process& parent = current();
                     auto* child = new Process;
                     child->layout_ = parent.layout_;
                     child->last_request_ = parent.last_request_;
                     instance() = child;
                   });
}

void Process::init(const JoinRequest& request) {
  const std::scoped_lock life_cycle(life_cycle_mutex_);
  if (is_initialized()) return;
  std::shared_ptr<Runtime> runtime;
  {
    const Settings settings = bootstrap_.prepare(Environment::current(), request);
    const ScopeExit conclude([&] { bootstrap_.conclude(runtime != nullptr); });
    runtime = std::make_shared<Runtime>(settings, request.check);
  }
  // Registered only now, so that it runs before the exit handlers of the libraries just used.
  [[maybe_unused]] static const int once = std::atexit([] {
    if (!LibraryCall::is_on_this_thread()) current().shut_down();
  });
  const std::scoped_lock lock(mutex_);
  layout_ = runtime->layout();
  runtime_ = std::move(runtime);
}

void Process::shut_down() {
  const auto running = [this] {
    const std::scoped_lock lock(mutex_);
    return runtime_;
  };
  // Checked first, so that an exit is not held up by another thread's init, which has no limit.
  if (!running()) return;
  const std::scoped_lock life_cycle(life_cycle_mutex_);
  const std::shared_ptr<Runtime> runtime = running();
  if (!runtime) return;
  runtime->shut_down();
  const std::scoped_lock lock(mutex_);
  runtime_.reset();
  layout_.reset();
  operations_.clear();
}

bool Process::is_initialized() {
  const std::scoped_lock lock(mutex_);
  return layout_.has_value();
}

Layout Process::layout() {
  const std::scoped_lock lock(mutex_);
  if (!layout_) throw_not_initialized();
  return *layout_;
}

void Process::run(const Call& call) {
  const std::shared_ptr<Runtime> runtime = this->runtime();
  Operation operation = make_operation(call, runtime->layout());
  operation.is_blocking = true;
  runtime->engine().submit(operation);
  runtime->engine().wait(operation, Deadline::never());
  if (operation.error) throw Error(*operation.error);
}

hvd_request Process::start(const Call& call) {
  const std::scoped_lock lock(mutex_);
  Runtime& runtime = *runtime_locked();
  auto operation = std::make_shared<Operation>(make_operation(call, runtime.layout()));
  const auto entry = operations_.emplace(++last_request_, std::move(operation)).first;
  try {
    runtime.engine().submit(*entry->second);
  } catch (...) {
    operations_.erase(entry);
    throw;
  }
  return entry->first;
}

bool Process::wait(hvd_request request, Deadline deadline) {
  const auto [runtime, operation] = find(request);
  if (!runtime->engine().wait(*operation, deadline)) return false;
  {
    const std::scoped_lock lock(mutex_);
    operations_.erase(request);
  }
  if (operation->error) throw Error(*operation->error);
  return true;
}

bool Process::poll(hvd_request request) {
  const auto [runtime, operation] = find(request);
  return runtime->engine().poll(*operation);
}

std::shared_ptr<Runtime> Process::runtime() {
  const std::scoped_lock lock(mutex_);
  return runtime_locked();
}

const std::shared_ptr<Runtime>& Process::runtime_locked() const {
  if (runtime_) return runtime_;
  if (!layout_) throw_not_initialized();
  throw Error(ErrorKind::kNotInitialized,
              fmt::format("this process is a forked child of rank {}, such as a data loader's "
                          "worker. Only the rank's own process can take part in operations",
                          layout_->rank));
}

Process::Request Process::find(hvd_request request) {
  const std::scoped_lock lock(mutex_);
  const auto entry = operations_.find(request);
  if (entry == operations_.end()) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("request {} is stale: it was waited for, or ended by a shutdown, or "
                            "never started in this process",
                            request));
  }
  return {runtime_, entry->second};
}

}  // namespace hvd
