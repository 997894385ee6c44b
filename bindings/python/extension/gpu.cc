#include "gpu.h"

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "arguments.h"
#include "errors.h"

namespace hvd::python {

Reference gpu_synchronize() {
  check(without_gil(hvd_gpu_synchronize));
  return none();
}

Reference add_nccl_folder(PyObject* arguments) {
  const char* folder = nullptr;
  if (PyArg_ParseTuple(arguments, "y:add_nccl_folder", &folder) == 0) throw PythonError{};
  check(without_gil([folder] { return hvd_add_nccl_folder(folder); }));
  return none();
}

Reference nccl_version() { return own(PyLong_FromLong(without_gil(hvd_nccl_version))); }

namespace {

// Runs with the GIL, and gets the function that allocates.
using Request = std::function<void(PyObject* allocate)>;

class Requests {
 public:
  // Never destroyed, since the library's threads may outlast static destructors.
  static Requests& instance() {
    static auto* only = new Requests;
    return *only;
  }

  // Returns false if no thread will serve the request.
  bool add(Request request) {
    const std::scoped_lock lock(mutex_);
    if (!is_open_) return false;
    queue_.push_back(std::move(request));
    changed_.notify_one();
    return true;
  }

  // Blocks. False once it is closed and empty.
  bool take(Request& request) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !queue_.empty() || !is_open_; });
    if (queue_.empty()) return false;
    request = std::move(queue_.front());
    queue_.pop_front();
    return true;
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    is_open_ = false;
    changed_.notify_one();
  }

  // The tensors that the library holds as scratch memory, by address. The GIL guards them.
  std::map<void*, Reference> scratch;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Request> queue_;
  bool is_open_ = true;
};

// `keep` gets the tensor and its address, with the GIL held.
void* allocate_with(std::int32_t device, void* stream, void* callers_stream,
                    std::span<const std::int64_t> shape, hvd_dtype dtype,
                    const std::function<void(Reference, void*)>& keep) {
  const auto answer = std::make_shared<std::promise<void*>>();
  std::future<void*> answered = answer->get_future();
  const bool is_served = Requests::instance().add([&, answer](PyObject* allocate) {
    void* address = nullptr;
    try {
      const Reference sizes = own(PyList_New(std::ssize(shape)));
      for (Py_ssize_t i = 0; i < std::ssize(shape); ++i) {
        PyList_SetItem(sizes.get(), i, own(PyLong_FromLongLong(shape[i])).release());
      }
      const Reference made = own(
          PyObject_CallFunction(allocate, "innOi", device, reinterpret_cast<Py_ssize_t>(stream),
                                reinterpret_cast<Py_ssize_t>(callers_stream), sizes.get(), dtype));
      PyObject* tensor = nullptr;
      PyObject* number = nullptr;
      if (PyArg_ParseTuple(made.get(), "OO", &tensor, &number) == 0) throw PythonError{};
      address = to_address(number);
      keep(share(tensor), address);
    } catch (const PythonError&) {
      // Show the framework's own error, which says what holds its memory.
      PyErr_WriteUnraisable(allocate);
    }
    answer->set_value(address);
  });
  return is_served ? answered.get() : nullptr;
}

void* allocate_scratch(void* /*context*/, std::int32_t device, std::size_t bytes, void* stream) {
  const auto size = static_cast<std::int64_t>(bytes);
  return allocate_with(device, stream, stream, {&size, 1}, HVD_UINT8,
                       [](Reference tensor, void* address) {
                         Requests::instance().scratch[address] = std::move(tensor);
                       });
}

// It does not wait, so the caller may hold the GIL.
void release_scratch(void* /*context*/, std::int32_t /*device*/, void* memory, void* /*stream*/) {
  Requests::instance().add(
      [=](PyObject* /*allocate*/) { Requests::instance().scratch.erase(memory); });
}

}  // namespace

Reference offer_gpu_memory() {
  static constexpr hvd_gpu_allocator kAllocator{allocate_scratch, release_scratch, nullptr};
  check(without_gil([] { return hvd_gpu_set_allocator(&kAllocator); }));
  return none();
}

Reference serve_gpu_memory(PyObject* allocate) {
  for (Request request; without_gil([&] { return Requests::instance().take(request); });) {
    request(allocate);
  }
  return none();
}

Reference withdraw_gpu_memory() {
  check(without_gil([] { return hvd_gpu_set_allocator(nullptr); }));
  Requests::instance().close();
  return none();
}

void* allocate_gpu_result(const hvd_tensor& input, std::span<const std::int64_t> shape,
                          Reference& tensor) {
  void* stream = nullptr;
  if (hvd_gpu_get_stream(input.device_index, &stream) != HVD_OK) return nullptr;
  return allocate_with(input.device_index, stream, input.stream, shape, input.dtype,
                       [&](Reference made, void* /*address*/) { tensor = std::move(made); });
}

}  // namespace hvd::python
