// The operations in flight, and everything that has to outlive them.
//
// The references live here and not in Python, where a KeyboardInterrupt between two bytecodes could
// drop a buffer that the library is still using. The GIL guards the table.
#pragma once

#include <hvd.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "python.h"
#include "result.h"

namespace hvd::python {

using Clock = std::chrono::steady_clock;
// It counts in floating point, so that no timeout overflows it.
using Deadline = std::chrono::time_point<Clock, std::chrono::duration<double>>;

struct Operation {
  // An hvd_allocator, whose context is the Operation.
  static void* allocate(void* context, std::size_t index, const std::int64_t* shape,
                        std::int32_t ndim, std::size_t bytes) noexcept;
  // An allocator for outputs that the caller has provided, which must have exactly the right size.
  static void* find_room(void* context, std::size_t index, const std::int64_t* shape,
                         std::int32_t ndim, std::size_t bytes) noexcept;

  Reference buffers;
  bool is_on_gpu = false;
  bool has_handle = false;  // False for a blocking call.
  // With a handle, `finish` makes the caller's value from the results, unless that is `output`.
  Reference finish;
  Reference output;
  // One for each tensor, where the library chooses the shapes.
  std::vector<std::unique_ptr<Result>> results;
  std::vector<std::span<std::byte>> rooms;
  // The outcome stays here until it is released, so that an interrupt cannot lose it.
  hvd_status status = HVD_PENDING;
  std::string error;
  Reference value;
  // A thread is waiting, and only that thread may remove the operation.
  bool awaited = false;
};

class Operations {
 public:
  static Operations& instance();

  // Records the operation that `submit(operation)` starts, which returns its request or throws.
  template <typename Submit>
  hvd_request start(Submit submit) {
    if (!abandoned_.empty()) release_abandoned();
    // The entry is made first, because nothing may fail once the library has the buffers.
    Table::node_type entry = new_entry();
    entry.key() = submit(entry.mapped());
    return table_.insert(std::move(entry)).position->first;
  }

  // Waits, and returns the tuple of results. If the operation has a `finish`, returns (finish,
  // results, GPU buffers), and returns the same again until release(). Returns None for an unknown
  // request. If a signal handler raises, the operation goes on.
  Reference wait(hvd_request request);
  // Lets the stream of a GPU operation wait for it, and drops the buffers. It raises what wait()
  // would. Otherwise a later wait() tells whether the output is valid, and returns no buffers.
  void wait_on_stream(hvd_request request);
  // Returns whether wait() would no longer block.
  bool wait_until(hvd_request request, Deadline deadline);
  void release(hvd_request request);
  // Does wait() and release() for an operation with an `output`, and returns that. Returns None for
  // any other.
  Reference collect(hvd_request request);

  // When hvd_wait_or_demand returns a name, a wait calls `function(name)` and then continues.
  void on_demand(Reference function) { serve_demand_ = std::move(function); }

  bool is_finished(hvd_request request) const;

  std::vector<hvd_request> requests() const;

  // Drops operations whose buffers the library no longer uses.
  void forget(const std::vector<hvd_request>& requests);

 private:
  using Table = std::unordered_map<hvd_request, Operation>;

  Table::node_type new_entry();
  // Returns the end of the table if the request is unknown, or was released during the wait.
  // After the deadline, or once a stream waits, it returns an operation that is still pending.
  Table::iterator await_outcome(hvd_request request, Deadline deadline = Deadline::max(),
                                bool is_on_stream = false);
  void release_abandoned();

  Table table_;
  Reference serve_demand_;
  std::vector<Table::node_type> spare_entries_;
  // Blocking calls that were interrupted. Nobody will wait for them again.
  std::vector<hvd_request> abandoned_;
};

}  // namespace hvd::python
