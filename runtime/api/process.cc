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

// These two limits keep the pool to a few MiB.
constexpr std::size_t kMostOperations = 4096;
constexpr std::size_t kLongestEncoding = 256;

template <typename... Fields>
void zero(Fields&... fields) {
  ((fields = Fields()), ...);
}

// Resets each field, since assigning a new Operation is far slower. The structured bindings fail to
// compile when a field is added.
void renew(Operation& operation) {
  auto& [description, buffers, allocate, gpu, send_rows, received_rows, last_to_join, is_blocking,
         is_on_demand, is_awaited_by_graph, notify, notify_context, encoded, sequence, place,
         ticket, is_awaited, is_stand_in, has_stand_ins, is_finished, error] = operation;
  zero(received_rows, last_to_join, is_blocking, is_on_demand, is_awaited_by_graph, notify,
       notify_context, sequence, place, ticket, is_awaited, is_stand_in, has_stand_ins,
       is_finished);
  buffers.clear();
  allocate = nullptr;
  gpu.reset();
  send_rows.clear();
  encoded.clear();
  error.reset();

  auto& [scope, name, kind, op, prescale, postscale, root, terms, tensors, is_on_gpu] = description;
  zero(root, is_on_gpu);
  scope.clear();
  name.clear();
  terms.clear();
  kind = Collective::kBarrier;
  op = ReduceOp::kSum;
  prescale = postscale = 1;
}

}  // namespace

std::shared_ptr<Operation> OperationPool::take() {
  if (spare_.empty()) return std::make_shared<Operation>();
  std::shared_ptr<Operation> operation = std::move(spare_.back());
  spare_.pop_back();
  renew(*operation);
  return operation;
}

void OperationPool::give_back(std::shared_ptr<Operation> operation) {
  const bool is_ordinary =
      !operation->gpu && operation->buffers.size() <= 1 && operation->send_rows.empty() &&
      operation->encoded.size() <= kLongestEncoding && !is_pairwise(operation->description.kind);
  if (is_ordinary && spare_.size() < kMostOperations) spare_.push_back(std::move(operation));
}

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

[[noreturn]] void throw_not_initialized() {
  throw Error(ErrorKind::kNotInitialized, "Horovod has not been initialized; call init() first");
}

}  // namespace

Process::Process() : gpus_(std::make_shared<Gpus>()) {}

Process& Process::current() { return *instance(); }

// Never destroyed, since other threads may still call it while the process exits.
Process*& Process::instance() {
  static Process* process = [] {
    install_hooks();
    return new Process;
  }();
  return process;
}

// A forked child has none of its parent's threads, and must not act as that rank. So it abandons
// the parent's state, including any held locks, and starts with a new one.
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
    Settings settings = bootstrap_.prepare(Environment::current(), request);
    settings.stack_source = [this](auto answer) { stack_printer_->request(std::move(answer)); };
    settings.gpus = gpus_;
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

Process::Request Process::prepare_locked(const Call& call) {
  const std::shared_ptr<Runtime>& runtime = runtime_locked();
  const auto set = runtime->process_sets().find(options_of(call).process_set);
  Request request{set->engine, pool_.take()};
  read_operation(call, *set, runtime->gpu(), *request.operation);
  if (is_pairwise(call.kind)) request.queue = {runtime, &runtime->point_to_point()};
  if (request.operation->gpu) request.gpu = {runtime, &runtime->gpu()};
  return request;
}

bool Process::Request::wait(Deadline deadline, std::string* demanded) const {
  if (!queue->wait_or_demand(*operation, deadline, demanded)) return false;
  if (!gpu) return true;
  // CUDA and NCCL may have been loaded since init, and we must shut down before their exit handlers
  // run.
  [[maybe_unused]] static const int once = std::atexit([] {
    if (!LibraryCall::is_on_this_thread()) current().shut_down();
  });
  return operation->error || gpu->await(*operation->gpu, deadline);
}

bool Process::Request::poll() const {
  return queue->poll(*operation) &&
         (!gpu || operation->error || gpu->await(*operation->gpu, Deadline::after({})));
}

void Process::Request::conclude() const {
  if (operation->error) {
    if (gpu) operation->gpu->hold_back_caller();
    throw Error(*operation->error);
  }
  if (gpu) gpu->conclude(*operation->gpu);
}

// Every owner of a reusable operation drops its reference under the mutex, so that the last owner
// can tell that it is the last.
void Process::end(Request request, Lock lock) {
  if (request.gpu || request.operation->error) {
    lock.unlock();
    return request.conclude();
  }
  if (request.operation.use_count() == 1) pool_.give_back(std::move(request.operation));
  request.operation.reset();
  lock.unlock();  // Unlock first, since this may hold the last reference to the queue.
}

void Process::run(const Call& call) {
  Lock lock(mutex_);
  Request request = prepare_locked(call);
  lock.unlock();
  request.operation->is_blocking = true;
  request.queue->submit(*request.operation);
  request.wait(Deadline::never());
  end(std::move(request), Lock(mutex_));
}

hvd_request Process::start(const Call& call) {
  const std::scoped_lock lock(mutex_);
  const auto entry = requests_.emplace(last_request_ + 1, prepare_locked(call)).first;
  try {
    entry->second.queue->submit(*entry->second.operation);
  } catch (...) {
    requests_.erase(entry);
    throw;
  }
  return ++last_request_;
}

bool Process::wait(hvd_request request, Deadline deadline, std::string* demanded) {
  Lock lock(mutex_);
  Request found = find_locked(request);
  lock.unlock();
  const bool is_finished = found.wait(deadline, demanded);
  lock.lock();
  if (!is_finished) {
    if (demanded != nullptr && demanded->empty() && runtime_) {
      *demanded = runtime_->process_sets().find_demand_beside(*found.queue, *found.operation);
    }
    found.operation.reset();
    lock.unlock();
    return false;
  }
  requests_.erase(request);
  end(std::move(found), std::move(lock));
  return true;
}

bool Process::poll(hvd_request request) {
  const std::scoped_lock lock(mutex_);
  return find_locked(request).poll();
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

const Process::Request& Process::find_locked(hvd_request request) const {
  const auto entry = requests_.find(request);
  if (entry == requests_.end()) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("request {} is stale: it was waited for, or ended by a shutdown, or "
                            "never started in this process",
                            request));
  }
  return entry->second;
}

}  // namespace hvd
