// The state behind the C interface: this process's runtime and its requests. It is the library's
// only global.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/api/arguments.h"
#include "runtime/api/runtime.h"
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/negotiation/operation.h"

namespace hvd {

// Reuses finished operations, since allocating one is a third of the cost of a small operation.
// Not thread-safe.
class OperationPool {
 public:
  // Returns a reset operation, whose description may still list one tensor.
  std::shared_ptr<Operation> take();
  // The operation must have finished, and have no other owner.
  void give_back(std::shared_ptr<Operation> operation);

 private:
  std::vector<std::shared_ptr<Operation>> spare_;
};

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
  Process();

  void init(const JoinRequest& request);
  void shut_down();
  bool is_initialized();
  RankLayout layout();
  // Throws unless this process can take part in operations.
  std::shared_ptr<Runtime> runtime();
  Gpus& gpus() { return *gpus_; }
  StackPrinter& stack_printer() { return *stack_printer_; }

  // Blocks until the operation has finished, and throws its error.
  void run(const Call& call);
  hvd_request start(const Call& call);
  // Returns false at the deadline, or when it has set `demanded` to the name of an on-demand
  // operation. Otherwise ends the request, and throws the operation's error.
  bool wait(hvd_request request, Deadline deadline, std::string* demanded = nullptr);
  bool poll(hvd_request request);

 private:
  using Lock = std::unique_lock<std::mutex>;

  // Keeps the queue and the operation alive while a thread waits, even through a shutdown.
  struct Request {
    std::shared_ptr<OperationQueue> queue;
    std::shared_ptr<Operation> operation;
    std::shared_ptr<GpuContext> gpu;  // Only for a GPU operation.

    // Whether the operation has finished. Unless completion is asynchronous, the GPU must have run
    // it too.
    bool wait(Deadline deadline, std::string* demanded = nullptr) const;
    bool poll() const;
    void conclude() const;
  };

  Request prepare_locked(const Call& call);
  // Releases a finished request, and throws its operation's error.
  void end(Request request, Lock lock);
  static Process*& instance();
  static void install_hooks();
  void leave_at_exit(int status);
  const std::shared_ptr<Runtime>& runtime_locked() const;
  const Request& find_locked(hvd_request request) const;

  const std::shared_ptr<Gpus> gpus_;
  const std::shared_ptr<StackPrinter> stack_printer_ = std::make_shared<StackPrinter>();

  std::mutex life_cycle_mutex_;  // Held throughout init and shutdown, which may take long.
  Bootstrap bootstrap_;          // Guarded by life_cycle_mutex_.

  std::mutex mutex_;  // Guards the members below. Never held while waiting.
  std::shared_ptr<Runtime> runtime_;
  // A forked child keeps its parent's layout, but has no runtime.
  std::optional<RankLayout> layout_;
  std::pmr::unsynchronized_pool_resource memory_;
  std::pmr::unordered_map<hvd_request, Request> requests_{&memory_};
  OperationPool pool_;
  hvd_request last_request_ = 0;
};

}  // namespace hvd
