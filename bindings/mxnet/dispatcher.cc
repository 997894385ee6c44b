#include "dispatcher.h"

#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <memory>
#include <thread>
#include <utility>

namespace hvd::mxnet {
namespace {

auto key_of(const Operation& operation) {
  return std::tuple(operation.options.process_set, operation.scope, operation.name);
}

hvd_status submit(Operation& operation) {
  hvd_options& options = operation.options;
  options.scope = operation.scope.c_str();
  options.name = operation.name.c_str();
  const hvd_tensor* tensors = operation.tensors.data();
  const std::size_t count = operation.tensors.size();
  switch (operation.kind) {
    case Kind::kBroadcast:
      return hvd_broadcast(tensors, count, operation.root, &options, &operation.request);
    case Kind::kReducescatter:
      return hvd_reducescatter(tensors, count, &options, &operation.request);
    case Kind::kAllreduce:
      break;
  }
  return hvd_allreduce(tensors, count, &options, &operation.request);
}

// MXNet's Python side takes the class of an exception from the start of its text.
void complete(const Operation& operation, const char* failure) {
  const Completion done = operation.completion.value_or(Completion{});
  if (failure == nullptr) return done.function(done.engine, done.parameter, nullptr);
  const std::runtime_error error(std::string("MXNetError: ") + failure);
  done.function(done.engine, done.parameter, &error);
}

}  // namespace

Dispatcher& Dispatcher::instance() {
  static auto* dispatcher = new Dispatcher;
  return *dispatcher;
}

Dispatcher::Dispatcher() {
  // MXNet's fork handler waits for its engine, which needs our thread, but the library's handler
  // blocks that thread. So we register a handler that waits first; handlers that are registered
  // later run earlier.
  static const pid_t owner = ::getpid();
  ::pthread_atfork(
      [] {
        while (::getpid() == owner && !instance().await_idle(std::chrono::hours(1))) {
        }
      },
      nullptr, nullptr);

  // Block all signals, so that they go to the program's own threads.
  sigset_t all;
  sigset_t previous;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, &previous);
  std::thread([this] { run(); }).detach();
  ::pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

Operation* Dispatcher::add(Operation operation) {
  auto* added = new Operation(std::move(operation));
  {
    const std::scoped_lock lock(mutex_);
    ++unfinished_;
  }
  post([this, added] { queues_[key_of(*added)].push_back(added); });
  return added;
}

void Dispatcher::start(Operation* operation, const Completion& completion) {
  post([this, operation, completion] {
    operation->completion = completion;
    start_next(key_of(*operation));
  });
}

void Dispatcher::dispose(Operation* operation) {
  post([this, operation] {
    const std::unique_ptr<Operation> owned(operation);
    const Key key = key_of(*operation);
    queues_.at(key).remove(operation);
    queues_.at(key).empty() ? void(queues_.erase(key)) : start_next(key);
    const std::scoped_lock lock(mutex_);
    if (--unfinished_ == 0) is_idle_.notify_all();
  });
}

bool Dispatcher::await_idle(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  return is_idle_.wait_for(lock, limit, [this] { return unfinished_ == 0; });
}

void Dispatcher::post(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  has_task_.notify_one();
}

void Dispatcher::run() {
  ::pthread_setname_np(::pthread_self(), "hvd-mxnet");
  for (;;) {
    std::unique_lock lock(mutex_);
    has_task_.wait(lock, [this] { return !tasks_.empty(); });
    const auto tasks = std::exchange(tasks_, {});
    lock.unlock();
    for (const auto& task : tasks) task();
  }
}

void Dispatcher::start_next(const Key& key) {
  Operation* operation = queues_.at(key).front();
  if (!operation->completion || std::exchange(operation->has_started, true)) return;
  operation->options.notify_context = operation;
  operation->options.notify = [](void* context) {
    instance().post([context] { collect(static_cast<Operation*>(context)); });
  };
  if (submit(*operation) != HVD_OK) complete(*operation, hvd_last_error());
}

void Dispatcher::collect(Operation* operation) {
  const hvd_status status = hvd_wait(operation->request, -1);
  // Nobody else has this request, so only a shutdown can have made it stale.
  const char* failure = status == HVD_ERROR_INVALID_ARGUMENT
                            ? "Horovod has been shut down while this operation was in flight"
                            : hvd_last_error();
  complete(*operation, status == HVD_OK ? nullptr : failure);
}

}  // namespace hvd::mxnet
