// The state behind the C interface: this process's runtime and its requests. It is the library's
// only global.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backends/shm/shared_heap.h"
#include "runtime/api/arguments.h"
#include "runtime/api/program_monitor.h"
#include "runtime/api/requests.h"
#include "runtime/api/runtime.h"
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/negotiation/operation.h"

namespace hvd {

// Runs the program's function for printing its stacks on a separate thread, so that heartbeats go
// on.
// Any thread may call it. A running print keeps this object alive.
class StackPrinter : public std::enable_shared_from_this<StackPrinter> {
 public:
  using Print = void (*)(int fd);
  using Answer = std::function<void(std::string text)>;

  void set(Print print);
  // Never waits. Requests that come during a print share its result.
  void request(Answer answer);

 private:
  void run(Print print);

  std::mutex mutex_;
  Print print_ = nullptr;
  std::vector<Answer> answers_;
};

// Any thread may call it.
class Process {
 public:
  static Process& current();
  explicit Process(std::shared_ptr<SharedHeap> heap);

  void init(const JoinRequest& request);
  void shut_down();
  bool is_initialized();
  RankLayout layout();
  // Throws unless this process can take part in operations.
  std::shared_ptr<Runtime> runtime();
  SharedHeap& heap() { return *heap_; }
  Gpus& gpus() { return *gpus_; }
  StackPrinter& stack_printer() { return *stack_printer_; }
  ProgramMonitor& program() { return program_; }

  // Blocks until the operation has finished, and throws its error.
  void run(const Call& call);
  hvd_request start(const Call& call);
  // Who waits for a GPU to run an operation that has been queued.
  enum class Waiter : std::uint8_t { kHost, kStream };
  // Returns false after the timeout, or when it has set `demanded` to the name of an on-demand
  // operation. Otherwise it throws the operation's error, and ends the request. But a request that
  // a stream waits for ends only with an error.
  bool wait(Waiter waiter, hvd_request id, std::chrono::milliseconds timeout,
            std::string* demanded);
  bool poll(hvd_request id);
  std::vector<int> find_missing(hvd_request id);

 private:
  using Lock = std::unique_lock<std::mutex>;

  RequestPointer prepare_locked(const Call& call);
  // Unless completion is asynchronous, the GPU must have run the operation too.
  static bool await_gpu(const CallerRequest& request, Deadline deadline,
                        Waiter waiter = Waiter::kHost);
  // Releases a finished request, and throws its operation's error.
  void end(RequestPointer request, Lock& lock);
  static Process*& instance();
  static void install_hooks();
  void leave_at_exit(int status);
  const std::shared_ptr<Runtime>& runtime_locked() const;

  const std::shared_ptr<SharedHeap> heap_;
  const std::shared_ptr<Gpus> gpus_;
  const std::shared_ptr<StackPrinter> stack_printer_ = std::make_shared<StackPrinter>();
  ProgramMonitor program_;

  std::mutex life_cycle_mutex_;  // Held throughout init and shutdown, which may take long.
  Bootstrap bootstrap_;          // Guarded by life_cycle_mutex_.

  std::mutex mutex_;  // Guards the members below. Never held while waiting.
  std::shared_ptr<Runtime> runtime_;
  // A forked child keeps its parent's layout, but has no runtime.
  std::optional<RankLayout> layout_;
  RequestTable requests_;
  RequestPool pool_;
};

}  // namespace hvd
