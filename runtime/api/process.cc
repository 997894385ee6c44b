#include "runtime/api/process.h"

#include <fmt/core.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "common/descriptor.h"
#include "common/scope_exit.h"
#include "common/thread.h"
#include "runtime/gpu/gpu_context.h"

namespace hvd {
namespace {

constexpr std::size_t kMaxText = std::size_t{64} << 10;

std::string capture(StackPrinter::Print print) {
  const Descriptor file(::memfd_create("hvd-stacks", MFD_CLOEXEC));
  if (!file) return "";
  print(file.get());
  std::string text(kMaxText, '\0');
  text.resize(std::max<ssize_t>(::pread(file.get(), text.data(), text.size(), 0), 0));
  return text;
}

}  // namespace

void StackPrinter::set(Print print) {
  const std::scoped_lock lock(mutex_);
  print_ = print;
}

void StackPrinter::request(Answer answer) {
  const std::scoped_lock lock(mutex_);
  if (print_ == nullptr) return answer("");
  answers_.push_back(std::move(answer));
  if (answers_.size() > 1) return;
  try {
    start_thread("hvd-stacks", [self = shared_from_this(), print = print_] {
      self->run(print);
    }).detach();
  } catch (const std::system_error&) {
    answers_.clear();  // No thread could be started. The launcher times out by itself.
  }
}

void StackPrinter::run(Print print) {
  const std::string text = capture(print);
  const std::scoped_lock lock(mutex_);
  for (const Answer& answer : std::exchange(answers_, {})) answer(text);
}

namespace {

// Longer timeouts count as unlimited, since they could overflow a Deadline.
constexpr std::chrono::milliseconds kLongestTimeout = std::chrono::years(100);

Deadline deadline_after(std::chrono::milliseconds timeout) {
  const bool is_unlimited = timeout.count() < 0 || timeout > kLongestTimeout;
  return is_unlimited ? Deadline::never() : Deadline::after(timeout);
}

[[noreturn]] void throw_not_initialized() {
  throw Error(ErrorKind::kNotInitialized, "Horovod has not been initialized; call init() first");
}

}  // namespace

Process::Process(std::shared_ptr<SharedHeap> heap)
    : heap_(std::move(heap)), gpus_(std::make_shared<Gpus>()) {}

Process& Process::current() { return *instance(); }

// Never destroyed, since other threads may still call it while the process exits.
Process*& Process::instance() {
  static Process* process = [] {
    install_hooks();
    return new Process(std::make_shared<SharedHeap>());
  }();
  return process;
}

// A forked child has none of its parent's threads, and must not act as that rank. So it abandons
// the parent's state, including any held locks, and starts with a new one.
void Process::install_hooks() {
  const auto before = [] {
    current().mutex_.lock();
    current().heap_->before_fork();
  };
  const auto in_parent = [] {
    current().heap_->after_fork_in_parent();
    current().mutex_.unlock();
  };
  const auto in_child = [] {
    const Process& parent = current();
    parent.heap_->after_fork_in_child();
    auto* child = new Process(parent.heap_);
    child->layout_ = parent.layout_;
    child->requests_.continue_after(parent.requests_);
    instance() = child;
  };
  ::pthread_atfork(before, in_parent, in_child);
}

void Process::init(const JoinRequest& request) {
  const std::scoped_lock life_cycle(life_cycle_mutex_);
  if (is_initialized()) return;
  program_.note_caller();
  std::shared_ptr<Runtime> runtime;
  {
    Settings settings = bootstrap_.prepare(Environment::current(), request);
    settings.stack_source = [this](auto answer) { stack_printer_->request(std::move(answer)); };
    settings.sample_program = [this](Usage& usage, bool is_at_standstill) {
      program_.sample(usage, is_at_standstill);
    };
    settings.gpus = gpus_;
    settings.heap = heap_;
    const ScopeExit conclude([&] { bootstrap_.conclude(runtime != nullptr); });
    runtime = std::make_shared<Runtime>(settings, request.check);
  }
  // Registered only now, so that it runs before the exit handlers of the libraries just used.
  [[maybe_unused]] static const int once =
      ::on_exit([](int status, void*) { current().leave_at_exit(status); }, nullptr);
  const std::scoped_lock lock(mutex_);
  layout_ = runtime->layout();
  runtime_ = std::move(runtime);
}

void Process::shut_down() {
  const auto running = [this] {
    const std::scoped_lock lock(mutex_);
    return runtime_;
  };
  // Check before locking, so that an exit does not wait for another thread's init, which has no
  // time limit.
  if (!running()) return;
  const std::scoped_lock life_cycle(life_cycle_mutex_);
  const std::shared_ptr<Runtime> runtime = running();
  if (!runtime) return;
  runtime->shut_down();
  const std::scoped_lock lock(mutex_);
  runtime_.reset();
  layout_.reset();
  requests_.clear();
  pool_.clear();
}

void Process::leave_at_exit(int status) {
  if (LibraryCall::is_on_this_thread()) return;
  shut_down();
  const std::unique_lock life_cycle(life_cycle_mutex_, std::try_to_lock);
  if (life_cycle && status == 0) bootstrap_.serve_to_the_end();
}

bool Process::is_initialized() {
  const std::scoped_lock lock(mutex_);
  return layout_.has_value();
}

RankLayout Process::layout() {
  const std::scoped_lock lock(mutex_);
  if (!layout_) throw_not_initialized();
  return *layout_;
}

// A spare request of the global set keeps its queue, which spares a repeated call from counting
// references.
RequestPointer Process::prepare_locked(const Call& call) {
  const std::shared_ptr<Runtime>& runtime = runtime_locked();
  const hvd_options& options = options_of(call);
  const hvd_process_set id = options.process_set;
  const auto added_set = id == HVD_GLOBAL_PROCESS_SET ? nullptr : runtime->process_sets().find(id);
  const ProcessSet& set = added_set ? *added_set : runtime->process_sets().world();
  RequestPointer request = pool_.take(options.name);
  read_operation(call, set, runtime->gpu(), request->operation);
  if (is_pairwise(call.kind)) {
    request->queue = {runtime, &runtime->point_to_point()};
  } else if (request->queue.get() != set.engine.get()) {
    request->queue = set.engine;
  }
  if (request->operation.gpu) request->gpu = {runtime, &runtime->gpu()};
  return request;
}

bool Process::await_gpu(const CallerRequest& request, Deadline deadline, Waiter waiter) {
  if (!request.gpu) return true;
  // CUDA and NCCL may have been loaded since init, and we must shut down before their exit handlers
  // run.
  [[maybe_unused]] static const int once = std::atexit([] {
    if (!LibraryCall::is_on_this_thread()) current().shut_down();
  });
  if (request.operation.error) return true;
  if (waiter == Waiter::kHost) return request.gpu->await(*request.operation.gpu, deadline);
  request.operation.gpu->hold_back_caller();
  return true;
}

// Every owner of a reusable request drops its reference under the mutex, so that the last owner can
// tell that it is the last. A queue is dropped only after that, since it may be destroyed.
void Process::end(RequestPointer request, Lock& lock) {
  const Operation& operation = request->operation;
  if (request->gpu || operation.error) {
    lock.unlock();
    if (!operation.error) return request->gpu->conclude(*operation.gpu);
    if (request->gpu) operation.gpu->hold_back_caller();
    throw Error(*operation.error);
  }
  std::shared_ptr<OperationQueue> other_queue;
  if (request.use_count() == 1) {
    const bool is_global = runtime_ && request->queue.get() == &runtime_->engine();
    if (!is_global) other_queue = std::move(request->queue);
    pool_.give_back(std::move(request));
  }
  request.reset();
  lock.unlock();
}

void Process::run(const Call& call) {
  const ProgramMonitor::Waiting waiting(program_);
  Lock lock(mutex_);
  RequestPointer request = prepare_locked(call);
  lock.unlock();
  request->queue->submit_and_wait(request->operation);
  await_gpu(*request, Deadline::never());
  lock.lock();
  end(std::move(request), lock);
}

hvd_request Process::start(const Call& call) {
  program_.note_caller();
  const std::scoped_lock lock(mutex_);
  RequestPointer prepared = prepare_locked(call);
  CallerRequest& request = *prepared;
  const hvd_request id = requests_.add(std::move(prepared));
  try {
    request.queue->submit(request.operation);
  } catch (...) {
    requests_.remove(id);
    throw;
  }
  return id;
}

bool Process::wait(Waiter waiter, hvd_request id, std::chrono::milliseconds timeout,
                   std::string* demanded) {
  const bool is_host = waiter == Waiter::kHost;
  Lock lock(mutex_);
  if (const CallerRequest& found = *requests_.at(id);
      is_host && !found.gpu && found.operation.is_released()) {
    end(requests_.remove(id), lock);
    return true;
  }
  RequestPointer request = requests_.at(id);
  lock.unlock();
  const ProgramMonitor::Waiting waiting(program_);
  const Deadline deadline = deadline_after(timeout);
  const bool is_finished = request->queue->wait_or_demand(request->operation, deadline, demanded) &&
                           await_gpu(*request, deadline, waiter);
  lock.lock();
  if (is_finished && (is_host || request->operation.error)) {
    requests_.remove(id);
    end(std::move(request), lock);
    return true;
  }
  if (!is_finished && demanded != nullptr && demanded->empty() && runtime_) {
    *demanded = runtime_->process_sets().find_demand_beside(*request->queue, request->operation);
  }
  if (request.use_count() > 1) request.reset();
  lock.unlock();
  return is_finished;
}

bool Process::poll(hvd_request id) {
  const std::scoped_lock lock(mutex_);
  const CallerRequest& request = *requests_.at(id);
  return request.queue->poll(request.operation) && await_gpu(request, Deadline::after({}));
}

std::vector<int> Process::find_missing(hvd_request id) {
  Lock lock(mutex_);
  const std::shared_ptr<Runtime> runtime = runtime_locked();
  RequestPointer request = requests_.at(id);
  lock.unlock();
  std::vector<int> missing =
      runtime->process_sets().find_missing(*request->queue, request->operation);
  lock.lock();
  if (request.use_count() > 1) request.reset();  // See end().
  lock.unlock();
  return missing;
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

}  // namespace hvd
