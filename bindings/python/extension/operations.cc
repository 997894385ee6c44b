#include "operations.h"

#include <algorithm>
#include <array>
#include <utility>

#include "errors.h"

namespace hvd::python {
namespace {

// How long a Ctrl-C can go unnoticed.
constexpr std::chrono::milliseconds kWaitSlice{100};
constexpr std::size_t kMostSpareEntries = 4096;

// The package gives short names in ASCII to the operations that it can start on demand.
using DemandedName = std::array<char, 256>;

// Reads the clock only if there is a deadline.
std::chrono::milliseconds next_slice(Deadline deadline) {
  if (deadline == Deadline::max()) return kWaitSlice;
  const auto left = std::clamp<Deadline::duration>(deadline - Clock::now(), {}, kWaitSlice);
  return std::chrono::ceil<std::chrono::milliseconds>(left);
}

// Returns HVD_PENDING if it has put a name in `demanded`, if a signal handler has raised an
// exception, or after the deadline.
hvd_status wait_in_slices(hvd_request request, Deadline deadline, DemandedName& demanded,
                          bool can_serve, bool is_on_stream) {
  const auto wait = is_on_stream ? hvd_wait_on_stream : hvd_wait_or_demand;
  const std::size_t capacity = can_serve ? demanded.size() : 0;
  demanded[0] = '\0';
  for (;;) {
    const std::int64_t slice = next_slice(deadline).count();
    const hvd_status status =
        without_gil([&] { return wait(request, slice, demanded.data(), capacity); });
    if (status != HVD_PENDING || demanded[0] != '\0' || PyErr_CheckSignals() != 0) return status;
    if (Clock::now() >= deadline) return status;
  }
}

Reference value_of(Operation& operation) {
  const auto count = static_cast<Py_ssize_t>(operation.results.size());
  Reference results = own(PyTuple_New(count));
  for (Py_ssize_t i = 0; i < count; ++i) {
    Reference result = Result::to_python(std::move(operation.results[i]));
    PyTuple_SetItem(results.get(), i, result.release());
  }
  if (!operation.finish) return results;
  const Reference gpu_buffers =
      operation.is_on_gpu ? share(operation.buffers.get()) : own(PyTuple_New(0));
  return own(PyTuple_Pack(3, operation.finish.get(), results.get(), gpu_buffers.get()));
}

const char* explain(hvd_status status) {
  // Nobody else has this request, so only a shutdown can have made it stale.
  return status == HVD_ERROR_INVALID_ARGUMENT
             ? "Horovod has been shut down while this operation was waited for"
             : hvd_last_error();
}

Reference outcome_of(Operation& operation) {
  if (operation.status != HVD_OK) raise_internal_error(operation.status, operation.error.c_str());
  if (!operation.value) operation.value = value_of(operation);
  return share(operation.value.get());
}

}  // namespace

void* Operation::allocate(void* context, std::size_t index, const std::int64_t* shape,
                          std::int32_t ndim, std::size_t bytes) noexcept {
  Result& result = *static_cast<Operation*>(context)->results[index];
  return result.allocate({shape, static_cast<std::size_t>(ndim)}, bytes);
}

void* Operation::find_room(void* context, std::size_t index, const std::int64_t* /*shape*/,
                           std::int32_t /*ndim*/, std::size_t bytes) noexcept {
  const std::span<std::byte> room = static_cast<Operation*>(context)->rooms[index];
  return room.size() == bytes ? room.data() : nullptr;
}

Operations& Operations::instance() {
  // Never destroyed: static destructors run when the interpreter is gone.
  static auto* operations = new Operations;
  return *operations;
}

Reference Operations::wait(hvd_request request) {
  const auto entry = await_outcome(request);
  if (entry == table_.end()) return none();
  Operation& operation = entry->second;
  if (operation.has_handle) return outcome_of(operation);
  // Remove it from the table before it is destroyed, since that may run Python code that calls us
  // again.
  const Table::node_type finished = table_.extract(entry);
  return outcome_of(finished.mapped());
}

void Operations::wait_on_stream(hvd_request request) {
  const auto entry = await_outcome(request, Deadline::max(), /*is_on_stream=*/true);
  if (entry == table_.end()) return;
  Operation& operation = entry->second;
  if (operation.status != HVD_PENDING && operation.status != HVD_OK) {
    raise_internal_error(operation.status, operation.error.c_str());
  }
  const Reference dropped = std::exchange(operation.buffers, own(PyTuple_New(0)));
}

bool Operations::wait_until(hvd_request request, Deadline deadline) {
  const auto entry = await_outcome(request, deadline);
  return entry == table_.end() || entry->second.status != HVD_PENDING;
}

Reference Operations::collect(hvd_request request) {
  auto entry = table_.find(request);
  if (entry == table_.end() || !entry->second.output) return none();
  entry = await_outcome(request);
  if (entry == table_.end()) return none();
  Operation& operation = entry->second;
  if (operation.has_handle) {
    // A signal that came during the wait must raise now, while the outcome is still here.
    operation.awaited = true;
    const bool has_raised = PyErr_CheckSignals() != 0;
    operation.awaited = false;
    if (has_raised) throw PythonError{};
  }
  Table::node_type spare = table_.extract(request);  // A signal handler may have started more.
  Operation finished = std::exchange(spare.mapped(), {});
  if (spare_entries_.size() < spare_entries_.capacity()) spare_entries_.push_back(std::move(spare));
  if (finished.status != HVD_OK) raise_internal_error(finished.status, finished.error.c_str());
  return std::move(finished.output);
}

Operations::Table::node_type Operations::new_entry() {
  if (table_.size() + 1 >= table_.bucket_count()) table_.reserve(2 * table_.size() + 2);
  if (spare_entries_.empty()) {
    spare_entries_.reserve(kMostSpareEntries);
    Table staging;
    return staging.extract(staging.try_emplace(0).first);
  }
  Table::node_type entry = std::move(spare_entries_.back());
  spare_entries_.pop_back();
  return entry;
}

Operations::Table::iterator Operations::await_outcome(hvd_request request, Deadline deadline,
                                                      bool is_on_stream) {
  for (;;) {
    const auto entry = table_.find(request);
    if (entry == table_.end()) return entry;
    Operation& operation = entry->second;
    if (operation.awaited) raise(PyExc_ValueError, "another thread is waiting for this handle");
    if (operation.status != HVD_PENDING) return entry;
    DemandedName demanded;
    operation.awaited = true;
    operation.status =
        wait_in_slices(request, deadline, demanded, serve_demand_ != nullptr, is_on_stream);
    if (operation.status != HVD_PENDING) {
      operation.awaited = false;
      if (operation.status != HVD_OK) {
        operation.error = explain(operation.status);
      } else if (is_on_stream) {
        operation.status = HVD_PENDING;
      }
      return table_.find(request);  // Another thread may have made the table grow.
    }
    // The function that serves a demand may wait for this very handle, and release it.
    const bool has_handle = operation.has_handle;
    operation.awaited = !has_handle;
    if (demanded[0] != '\0') {
      Py_DecRef(PyObject_CallFunction(serve_demand_.get(), "s", demanded.data()));
    }
    if (!has_handle) operation.awaited = false;
    if (PyErr_Occurred() != nullptr) {
      if (!has_handle) abandoned_.push_back(request);
      throw PythonError{};
    }
    if (Clock::now() >= deadline) return table_.find(request);
  }
}

void Operations::release(hvd_request request) {
  const auto entry = table_.find(request);
  if (entry != table_.end() && entry->second.status != HVD_PENDING) forget({request});
}

bool Operations::is_finished(hvd_request request) const {
  const auto entry = table_.find(request);
  if (entry == table_.end()) {
    raise(PyExc_ValueError, "the handle is unknown: it was synchronized, or forgotten at shutdown");
  }
  if (entry->second.status != HVD_PENDING) return true;
  int finished = 0;
  check(hvd_poll(request, &finished));
  return finished != 0;
}

std::vector<hvd_request> Operations::requests() const {
  std::vector<hvd_request> requests;
  requests.reserve(table_.size());
  for (const auto& [request, operation] : table_) requests.push_back(request);
  return requests;
}

void Operations::forget(const std::vector<hvd_request>& requests) {
  Table forgotten;  // Destroyed last, when the table is consistent again.
  for (const hvd_request request : requests) {
    const auto entry = table_.find(request);
    if (entry != table_.end() && !entry->second.awaited) forgotten.insert(table_.extract(entry));
  }
}

void Operations::release_abandoned() {
  std::vector<hvd_request> released;
  std::erase_if(abandoned_, [&released](hvd_request request) {
    int finished = 0;
    if (hvd_poll(request, &finished) == HVD_OK) {
      if (finished == 0) return false;
      hvd_wait(request, 0);  // Only to end the request: nobody wants its outcome.
      released.push_back(request);
    }
    return true;  // The shutdown that made the request stale also removes it.
  });
  forget(released);
}

}  // namespace hvd::python
