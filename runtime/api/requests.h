// Keeps the operations that the C interface has started, and reuses those that have finished.
// Nothing here is thread-safe.
#pragma once

#include <hvd.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "runtime/engine/operation_queue.h"

namespace hvd {

class GpuContext;

// Keeps the queue and the operation alive while a thread waits, even through a shutdown.
struct CallerRequest {
  Operation operation;
  std::shared_ptr<OperationQueue> queue;
  std::shared_ptr<GpuContext> gpu;  // Only for a GPU operation.
  hvd_request id = 0;               // Only for an asynchronous call.
  std::size_t bucket = 0;           // These two are the RequestPool's.
  std::shared_ptr<CallerRequest> next_spare;
};

using RequestPointer = std::shared_ptr<CallerRequest>;

// Finds a finished request by the name of its operation. A training loop repeats its calls, so that
// request usually has the right description already, encoded and with its id in the cache.
class RequestPool {
 public:
  // The name may be null. The result's operation is whatever it was last used for. Pass it to
  // read_operation().
  RequestPointer take(const char* given);
  // The operation must have finished, and the request must have no other owner.
  void give_back(RequestPointer request);
  void clear();

 private:
  std::vector<RequestPointer> buckets_;  // Each is a list.
  std::size_t next_victim_ = 0;
  std::size_t size_ = 0;
};

// The asynchronous requests that have not been waited for. An id's low bits are its index.
class RequestTable {
 public:
  // Gives the request an id above all earlier ones.
  hvd_request add(RequestPointer request);
  // Throws an Error of kind kInvalidArgument for an id that is not in the table.
  const RequestPointer& at(hvd_request id) const;
  // Returns null for such an id.
  RequestPointer remove(hvd_request id);
  void clear();
  // Makes sure that no id of `other` is ever used here.
  void continue_after(const RequestTable& other) { last_id_ = other.last_id_; }

 private:
  std::size_t index_of(hvd_request id) const { return id & (entries_.size() - 1); }
  bool contains(hvd_request id) const;

  std::vector<RequestPointer> entries_ =
      std::vector<RequestPointer>(2);  // Their number is a power of two.
  std::size_t size_ = 0;
  hvd_request last_id_ = 0;
};

}  // namespace hvd
