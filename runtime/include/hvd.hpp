// A C++20 wrapper for hvd.h, with RAII resources, ranges as tensors, and errors as exceptions.
// hvd.h documents each operation. Its functions and these can be mixed freely.
#ifndef HVD_HPP
#define HVD_HPP

#include <hvd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <new>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace hvd {
inline namespace v1 {

class Error : public std::runtime_error {
 public:
  Error(hvd_status status, const std::string& text) : std::runtime_error(text), status_(status) {}
  hvd_status status() const { return status_; }

 private:
  hvd_status status_;
};

// Throws an Error if `status`, which a function of hvd.h has just returned, is not HVD_OK.
inline void check(hvd_status status) {
  if (status != HVD_OK) throw Error(status, hvd_last_error());
}

namespace detail {

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw Error(HVD_ERROR_INVALID_ARGUMENT, otherwise);
}

template <typename T>
consteval hvd_dtype find_dtype() {
  if constexpr (std::is_same_v<T, bool>) return HVD_BOOL;
  if constexpr (std::is_same_v<T, std::byte> || std::is_same_v<T, char>) return HVD_UINT8;
  if constexpr (std::is_same_v<T, float>) return HVD_FLOAT32;
  if constexpr (std::is_same_v<T, double>) return HVD_FLOAT64;
  if constexpr (std::is_same_v<T, std::complex<float>>) return HVD_COMPLEX64;
  if constexpr (std::is_same_v<T, std::complex<double>>) return HVD_COMPLEX128;
  if constexpr (std::is_integral_v<T> && sizeof(T) <= 8) {
    return HVD_INT8 + 2 * std::countr_zero(sizeof(T)) + (std::is_signed_v<T> ? 0 : 1);
  }
  return -1;
}

}  // namespace detail

// The hvd_dtype of T. Specialise it for your own 16-bit float type, such as CUDA's __half.
template <typename T>
inline constexpr hvd_dtype kDtype = detail::find_dtype<T>();

template <typename T>
concept Element = kDtype<std::remove_cv_t<T>> >= 0;

// A span, or a container that outlives the expression: an operation borrows its memory.
template <typename R>
concept Elements = std::ranges::contiguous_range<R> && std::ranges::sized_range<R> &&
                   std::ranges::borrowed_range<R> && Element<std::ranges::range_value_t<R>>;

// For a container whose elements the ranks of one host reduce without copies, such as
// std::vector<float, hvd::SharedAllocator<float>>. See hvd_allocate_shared.
template <typename T>
struct SharedAllocator {
  using value_type = T;  // NOLINT(readability-identifier-naming)

  SharedAllocator() = default;
  template <typename Other>
  SharedAllocator(const SharedAllocator<Other>& /*other*/) {}
  bool operator==(const SharedAllocator&) const = default;

  T* allocate(std::size_t count) {
    void* memory = nullptr;
    if (count > SIZE_MAX / sizeof(T) || hvd_allocate_shared(count * sizeof(T), &memory) != HVD_OK) {
      throw std::bad_alloc();
    }
    return static_cast<T*>(memory);
  }
  void deallocate(T* memory, std::size_t /*count*/) { hvd_free_shared(memory); }
};

// A view of a number or a range. The result overwrites the input, unless `into` sets an output.
class Tensor {
 public:
  template <Elements R>
  Tensor(R&& elements) : Tensor(std::ranges::data(elements), std::ranges::size(elements)) {}
  template <Element T>
  Tensor(T& number) : Tensor(&number, 1) {
    shape_.clear();
  }

  // Returns a view of the same elements with this shape, in row-major order.
  [[nodiscard]] Tensor shaped(std::vector<std::int64_t> shape) const {
    std::size_t count = 1;
    bool fits = true;
    for (const std::int64_t extent : shape) {
      fits = fits && extent >= 0 && !__builtin_mul_overflow(count, extent, &count);
    }
    detail::require(fits && count == count_, "the shape does not fit the number of elements");
    Tensor changed = *this;
    changed.shape_ = std::move(shape);
    return changed;
  }

  [[nodiscard]] Tensor into(const Tensor& output) const {
    detail::require(output.view_.dtype == view_.dtype, "the output's type is not the input's");
    Tensor changed = *this;
    changed.view_.output = output.view_.output;
    changed.room_ = output.count_;
    return changed;
  }

  // Returns a view whose input and output are in GPU memory. `stream` is a cudaStream_t.
  [[nodiscard]] Tensor on_gpu(std::int32_t device, void* stream = nullptr) const {
    Tensor changed = *this;
    changed.view_.device_type = HVD_DEVICE_CUDA;
    changed.view_.device_index = device;
    changed.view_.stream = stream;
    return changed;
  }

  std::size_t size() const { return count_; }
  std::int64_t rows() const { return shape_.empty() ? 1 : shape_.front(); }

  // Returns an hvd_tensor that is valid while this object lives. Throws unless the output has
  // `result_size` elements.
  hvd_tensor view(std::size_t result_size) const {
    detail::require(result_size == room_, "the output's size is not that of the result");
    return view();
  }
  hvd_tensor view() const {
    hvd_tensor described = view_;
    described.shape = shape_.data();
    described.ndim = static_cast<std::int32_t>(shape_.size());
    return described;
  }

 private:
  template <typename T>
  Tensor(T* data, std::size_t count)
      : shape_{static_cast<std::int64_t>(count)}, count_(count), room_(count) {
    view_.input = data;
    view_.dtype = kDtype<std::remove_cv_t<T>>;
    if constexpr (!std::is_const_v<T>) view_.output = data;
  }

  hvd_tensor view_{};
  std::vector<std::int64_t> shape_;
  std::size_t count_;
  std::size_t room_;
};

struct Options {
  std::string name{};
  hvd_reduce_op op = HVD_AVERAGE;
  double prescale = 1;
  double postscale = 1;
  hvd_process_set process_set = HVD_GLOBAL_PROCESS_SET;
  std::uint32_t flags = 0;
};

// An operation in flight. The destructor waits for it, since it still uses the buffers, but does
// not report errors: call `wait` for that. During an exception, other ranks may be waiting for an
// operation that this rank will never start. The destructor then waits for at most kPatience, and
// leaves the job if the operation has still not finished.
class [[nodiscard]] Request {
 public:
  static constexpr std::chrono::milliseconds kPatience{5000};

  Request() = default;
  explicit Request(hvd_request request) : request_(request) {}
  Request(Request&& other) noexcept : request_(std::exchange(other.request_, 0)) {}
  Request& operator=(Request other) noexcept {
    std::swap(request_, other.request_);
    return *this;
  }
  ~Request() {
    const std::int64_t limit = std::uncaught_exceptions() > exceptions_ ? kPatience.count() : -1;
    if (request_ != 0 && hvd_wait(request_, limit) == HVD_PENDING) hvd_shutdown();
  }

  // Once one of these has seen the operation finish, later calls return at once.
  void wait() { conclude(-1); }
  bool wait_for(std::chrono::milliseconds timeout) {
    return conclude(std::max<std::int64_t>(timeout.count(), 0));
  }
  bool is_finished() const {
    int finished = 1;
    if (request_ != 0) check(hvd_poll(request_, &finished));
    return finished != 0;
  }

 private:
  bool conclude(std::int64_t timeout_ms) {
    const hvd_status status = request_ == 0 ? HVD_OK : hvd_wait(request_, timeout_ms);
    if (status == HVD_PENDING) return false;
    request_ = 0;
    check(status);
    return true;
  }

  hvd_request request_ = 0;
  int exceptions_ = std::uncaught_exceptions();
};

// Joins the job, and leaves it on destruction. If the process had already joined, it does neither.
class Job {
 public:
  explicit Job(const hvd_init_options* options = nullptr) : is_owner_(hvd_is_initialized() == 0) {
    check(hvd_init(options));
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() {
    if (is_owner_) hvd_shutdown();
  }

 private:
  bool is_owner_;
};

inline hvd_layout layout() {
  hvd_layout own = HVD_LAYOUT_INIT;
  check(hvd_get_layout(&own));
  return own;
}

struct Place {
  std::int32_t position = 0;  // Among the members, or -1.
  std::int32_t size = 0;
};

inline Place place_in(hvd_process_set set) {
  Place place;
  check(hvd_get_place_in_set(set, &place.position, &place.size));
  return place;
}

inline int rank() { return layout().rank; }
inline int size() { return layout().size; }

// Every rank of the job must create and destroy its process sets in the same order, before it
// leaves the job. During an exception the destructor does not remove the set, since the other ranks
// may never reach their own removal.
class ProcessSet {
 public:
  explicit ProcessSet(const std::vector<std::int32_t>& ranks) {
    check(hvd_add_process_set(ranks.data(), ranks.size(), &id_));
  }
  ProcessSet(const ProcessSet&) = delete;
  ProcessSet& operator=(const ProcessSet&) = delete;
  ~ProcessSet() {
    if (std::uncaught_exceptions() == exceptions_) hvd_remove_process_set(id_);
  }

  operator hvd_process_set() const { return id_; }
  bool is_member() const { return place_in(id_).position >= 0; }

 private:
  hvd_process_set id_ = 0;
  int exceptions_ = std::uncaught_exceptions();
};

// Returns how many of `rows` a reducescatter leaves on this rank.
inline std::int64_t share_of_rows(std::int64_t rows, hvd_process_set set = HVD_GLOBAL_PROCESS_SET) {
  const auto [position, members] = place_in(set);
  detail::require(position >= 0, "this rank is not a member of the process set");
  return rows / members + (position < rows % members ? 1 : 0);
}

namespace detail {

inline hvd_options for_c(const Options& options, const char* scope) {
  require(options.name.find('\0') == std::string::npos, "the name holds a NUL");
  hvd_options converted = HVD_OPTIONS_INIT;
  converted.name = options.name.c_str();
  converted.scope = scope;
  converted.flags = options.flags;
  converted.op = options.op;
  converted.prescale = options.prescale;
  converted.postscale = options.postscale;
  converted.process_set = options.process_set;
  return converted;
}

template <typename T>
hvd_options gathering(hvd_options options, const hvd_tensor& input, std::vector<T>& output) {
  static_assert(!std::is_same_v<T, bool>, "std::vector<bool> holds bits");
  require(input.dtype == kDtype<T>, "the output's type is not the input's");
  require(input.device_type == HVD_DEVICE_CPU, "a std::vector cannot hold a result on a GPU");
  const std::less<const void*> is_before;
  require(is_before(input.input, output.data()) ||
              !is_before(input.input, output.data() + output.capacity()),
          "the input is within the output, which will be resized");
  options.allocator_context = &output;
  options.allocate = [](void* context, std::size_t, const std::int64_t*, std::int32_t,
                        std::size_t bytes) -> void* {
    try {
      static_cast<std::vector<T>*>(context)->resize(bytes / sizeof(T));
      return static_cast<std::vector<T>*>(context)->data();
    } catch (const std::exception&) {
      return nullptr;
    }
  };
  return options;
}

template <typename Function, typename... Arguments>
Request start(Function function, const hvd_options& options, Arguments... arguments) {
  hvd_request request = 0;
  check(function(arguments..., &options, &request));
  return Request(request);
}

inline std::vector<hvd_tensor> views_of(const std::vector<Tensor>& group) {
  std::vector<hvd_tensor> views;
  views.reserve(group.size());
  for (const Tensor& tensor : group) views.push_back(tensor.view(tensor.size()));
  return views;
}

inline Options blocking(Options options) {
  options.flags |= HVD_WAIT_FOLLOWS;
  return options;
}

}  // namespace detail

// ---- Operations that return at once. They borrow all buffers, output vectors too. ----

inline Request allreduce_async(const Tensor& tensor, const Options& options = {}) {
  const hvd_tensor view = tensor.view(tensor.size());
  return detail::start(hvd_allreduce, detail::for_c(options, "allreduce"), &view, 1U);
}

inline Request grouped_allreduce_async(const std::vector<Tensor>& group,
                                       const Options& options = {}) {
  return detail::start(hvd_allreduce, detail::for_c(options, "grouped_allreduce"),
                       detail::views_of(group).data(), group.size());
}

inline Request broadcast_async(const Tensor& tensor, int root, const Options& options = {}) {
  const hvd_tensor view = tensor.view(tensor.size());
  return detail::start(hvd_broadcast, detail::for_c(options, "broadcast"), &view, 1U, root);
}

template <Element T>
Request allgather_async(const Tensor& input, std::vector<T>& output, const Options& options = {}) {
  const hvd_tensor view = input.view();
  return detail::start(hvd_allgather,
                       detail::gathering(detail::for_c(options, "allgather"), view, output), &view,
                       1U);
}

// Each list is either empty or has one entry for each member of the process set.
struct Splits {
  std::span<const std::int64_t> send_rows{};
  std::span<std::int64_t> received_rows{};
};

template <Element T>
Request alltoall_async(const Tensor& input, std::vector<T>& output, const Splits& splits = {},
                       const Options& options = {}) {
  const auto members = static_cast<std::size_t>(place_in(options.process_set).size);
  const auto list = [members](auto rows) {
    detail::require(rows.empty() || rows.size() == members, "give a number of rows for each rank");
    return rows.empty() ? nullptr : rows.data();
  };
  const hvd_tensor view = input.view();
  return detail::start(hvd_alltoall,
                       detail::gathering(detail::for_c(options, "alltoall"), view, output), &view,
                       list(splits.send_rows), list(splits.received_rows));
}

// Use `into` to give the tensor an output of `share_of_rows` rows.
inline Request reducescatter_async(const Tensor& tensor, const Options& options = {}) {
  const auto rows = static_cast<std::size_t>(std::max<std::int64_t>(tensor.rows(), 1));
  const auto own = static_cast<std::size_t>(share_of_rows(tensor.rows(), options.process_set));
  const hvd_tensor view = tensor.view(tensor.size() / rows * own);
  return detail::start(hvd_reducescatter, detail::for_c(options, "reducescatter"), &view, 1U);
}

inline Request send_async(const Tensor& tensor, int peer, const Options& options = {}) {
  const hvd_tensor view = tensor.view();
  return detail::start(hvd_send, detail::for_c(options, "message"), &view, peer);
}

inline Request recv_async(const Tensor& tensor, int peer, const Options& options = {}) {
  const hvd_tensor view = tensor.view(tensor.size());
  return detail::start(hvd_recv, detail::for_c(options, "message"), &view, peer);
}

inline Request barrier_async(const Options& options = {}) {
  return detail::start(hvd_barrier, detail::for_c(options, "barrier"));
}

// ---- Operations that block ----

inline void allreduce(const Tensor& tensor, const Options& options = {}) {
  allreduce_async(tensor, detail::blocking(options)).wait();
}

inline void grouped_allreduce(const std::vector<Tensor>& group, const Options& options = {}) {
  grouped_allreduce_async(group, detail::blocking(options)).wait();
}

inline void broadcast(const Tensor& tensor, int root, const Options& options = {}) {
  broadcast_async(tensor, root, detail::blocking(options)).wait();
}

template <Element T>
void allgather(const Tensor& input, std::vector<T>& output, const Options& options = {}) {
  allgather_async(input, output, detail::blocking(options)).wait();
}

template <Element T>
void alltoall(const Tensor& input, std::vector<T>& output, const Splits& splits = {},
              const Options& options = {}) {
  alltoall_async(input, output, splits, detail::blocking(options)).wait();
}

inline void reducescatter(const Tensor& tensor, const Options& options = {}) {
  reducescatter_async(tensor, detail::blocking(options)).wait();
}

inline void send(const Tensor& tensor, int peer, const Options& options = {}) {
  send_async(tensor, peer, detail::blocking(options)).wait();
}

inline void recv(const Tensor& tensor, int peer, const Options& options = {}) {
  recv_async(tensor, peer, detail::blocking(options)).wait();
}

inline void barrier(const Options& options = {}) {
  barrier_async(detail::blocking(options)).wait();
}

// Returns the last rank to join.
inline int join() {
  std::int32_t last = 0;
  check(hvd_join(&last, nullptr, nullptr));
  return last;
}

}  // namespace v1
}  // namespace hvd

#endif  // HVD_HPP
