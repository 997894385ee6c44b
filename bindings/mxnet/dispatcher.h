// A thread that starts operations when MXNet's engine is ready for them, and reports their
// completion.
#pragma once

#include <hvd.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "mxnet_abi.h"

namespace hvd::mxnet {

enum class Kind : std::int32_t { kAllreduce, kBroadcast, kReducescatter };

struct Operation {
  Kind kind = Kind::kAllreduce;
  std::string scope;
  std::string name;
  hvd_options options = HVD_OPTIONS_INIT;
  std::int32_t root = 0;
  // The dimensions of all tensors, whose shapes point into this.
  std::vector<std::int64_t> dimensions;
  std::vector<hvd_tensor> tensors;

  // Only the dispatcher's thread uses the members below.
  std::optional<Completion> completion;  // Set once the engine is ready.
  hvd_request request = 0;
  bool has_started = false;
};

// Any thread may call it. Neither the engine's threads nor its own ever need Python's GIL, which
// a fork holds while it waits for the engine.
//
// Operations of one name run in the order of their calls, so a name may be used again at once.
class Dispatcher {
 public:
  // It lasts as long as the process, since the engine may call it until the very end.
  static Dispatcher& instance();

  // Exactly one `dispose` must follow, after at most one `start`.
  Operation* add(Operation operation);
  void start(Operation* operation, const Completion& completion);
  void dispose(Operation* operation);

  // Returns false if some operation is still unfinished after `limit`.
  bool await_idle(std::chrono::milliseconds limit);

 private:
  using Key = std::tuple<hvd_process_set, std::string, std::string>;

  Dispatcher();
  void post(std::function<void()> task);
  void run();
  void start_next(const Key& key);
  static void collect(Operation* operation);

  std::mutex mutex_;  // Guards the next two members.
  std::deque<std::function<void()>> tasks_;
  int unfinished_ = 0;
  std::condition_variable has_task_;
  std::condition_variable is_idle_;

  std::map<Key, std::list<Operation*>> queues_;  // Only the dispatcher's thread uses this.
};

}  // namespace hvd::mxnet
