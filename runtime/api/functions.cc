// The functions of hvd.h. They call the Process, and turn exceptions into a status and a message.
#include <hvd.h>
#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/environment.h"
#include "common/variables.h"
#include "common/version.h"
#include "runtime/api/arguments.h"
#include "runtime/api/process.h"
#include "runtime/gpu/gpu_context.h"

namespace hvd {
namespace {

// ---- Each thread's latest error message. Unlike a thread_local std::string, this works in exit
// handlers too.

thread_local const char* current = "";

// This key owns the copy that `current` points to. Its destructor runs when a thread ends, but not
// at exit.
const std::optional<pthread_key_t>& owner() {
  static const auto key = []() -> std::optional<pthread_key_t> {
    pthread_key_t created{};
    const auto release = [](void* text) {
      current = "";
      std::free(text);
    };
    return ::pthread_key_create(&created, release) == 0 ? std::optional(created) : std::nullopt;
  }();
  return key;
}

void set_last_error(const char* message) noexcept {
  current = "out of memory";
  if (!owner()) return;
  void* previous = ::pthread_getspecific(*owner());
  char* copy = ::strdup(message);
  if (copy == nullptr || ::pthread_setspecific(*owner(), copy) != 0) return std::free(copy);
  std::free(previous);
  current = copy;
}

const char* last_error() noexcept { return current; }

static_assert(static_cast<int>(DataType::kComplex128) == HVD_COMPLEX128);
// scripts/abi-check cannot see this struct, since no function's signature names it.
static_assert(sizeof(hvd_allocation) == 16 && offsetof(hvd_allocation, rows) == 8);

hvd_status status_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kInvalidArgument:
      return HVD_ERROR_INVALID_ARGUMENT;
    case ErrorKind::kNotInitialized:
      return HVD_ERROR_NOT_INITIALIZED;
    case ErrorKind::kMismatch:
      return HVD_ERROR_MISMATCH;
    case ErrorKind::kShutDown:
      return HVD_ERROR_SHUT_DOWN;
    case ErrorKind::kInterrupted:
      return HVD_ERROR_INTERRUPTED;
    case ErrorKind::kRemoved:
      return HVD_ERROR_REMOVED;
    case ErrorKind::kSystem:
      return HVD_ERROR_SYSTEM;
    case ErrorKind::kJobFailed:
    case ErrorKind::kTransport:
    case ErrorKind::kProtocol:
      break;
  }
  return HVD_ERROR_JOB_FAILED;
}

hvd_status report(hvd_status status, const char* message) {
  set_last_error(message);
  return status;
}

template <typename Action>
hvd_status guarded(Action action) {
  const LibraryCall call;
  try {
    action();
    return HVD_OK;
  } catch (const Error& error) {
    return report(status_of(error.kind()), error.what());
  } catch (const std::exception& error) {
    return report(HVD_ERROR_SYSTEM, error.what());
  }
}

template <typename T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error(ErrorKind::kInvalidArgument, std::string(name) + " is NULL");
  return *pointer;
}

std::vector<int> read_members(const int32_t* ranks, size_t count) {
  if (count > 0) required(ranks, "ranks");
  if (count > kMaxRanks) {
    throw Error(ErrorKind::kInvalidArgument,
                "a process set has at most " + std::to_string(kMaxRanks) + " ranks");
  }
  return {ranks, ranks + count};
}

std::string read_text(const char* given, const char* name) {
  std::string text(&required(given, name));
  if (text.size() > HVD_MAX_NAME_BYTES) {
    throw Error(ErrorKind::kInvalidArgument,
                std::string(name) + " is longer than HVD_MAX_NAME_BYTES");
  }
  return text;
}

hvd_status launch(const Call& call, hvd_request* request) {
  return guarded([&] {
    if (request == nullptr) {
      Process::current().run(call);
    } else {
      *request = 0;
      *request = Process::current().start(call);
    }
  });
}

cuda::Stream library_stream_of(Gpu& gpu) {
  const GpuStream* own = allocating_stream();
  return own != nullptr && &own->gpu() == &gpu ? own->handle() : gpu.public_stream();
}

hvd_status wait_for(Process::Waiter waiter, hvd_request request, std::int64_t limit_ms, char* name,
                    std::size_t capacity) {
  bool is_finished = true;
  const hvd_status status = guarded([&] {
    if (capacity > 0) required(name, "name") = '\0';
    std::string demanded;
    is_finished = Process::current().wait(waiter, request, std::chrono::milliseconds(limit_ms),
                                          capacity > 0 ? &demanded : nullptr);
    if (capacity > 0) name[demanded.copy(name, capacity - 1)] = '\0';
  });
  return is_finished ? status : HVD_PENDING;
}

}  // namespace
}  // namespace hvd

using hvd::Collective;
using hvd::Process;

const char* hvd_last_error() { return hvd::last_error(); }

const char* hvd_version() { return hvd::version(); }

hvd_status hvd_init(const hvd_init_options* options) {
  return hvd::guarded([&] { Process::current().init(hvd::read_init_options(options)); });
}

hvd_status hvd_shutdown() {
  return hvd::guarded([] { Process::current().shut_down(); });
}

hvd_status hvd_abort(const char* cause) {
  return hvd::guarded([&] {
    const std::string text = hvd::read_text(cause, "the cause");
    Process::current().runtime()->abort(text);
  });
}

int hvd_is_initialized() {
  bool is_initialized = false;
  hvd::guarded([&] { is_initialized = Process::current().is_initialized(); });
  return is_initialized ? 1 : 0;
}

hvd_status hvd_get_layout(hvd_layout* layout) {
  return hvd::guarded([&] {
    hvd::check_struct_size(hvd::required(layout, "layout").struct_size, sizeof(*layout),
                           "hvd_layout");
    const hvd::RankLayout own = Process::current().layout();
    *layout = {.struct_size = sizeof(*layout),
               .rank = own.rank,
               .size = own.size,
               .local_rank = own.local_rank,
               .local_size = own.local_size,
               .cross_rank = own.cross_rank,
               .cross_size = own.cross_size,
               .is_homogeneous = own.is_homogeneous ? 1 : 0};
  });
}

hvd_status hvd_set_stack_printer(void (*print)(int fd)) {
  return hvd::guarded([&] { Process::current().stack_printer().set(print); });
}

int hvd_is_elastic() {
  bool is_elastic = false;
  hvd::guarded([&] { is_elastic = hvd::Environment::current().text("HOROVOD_ELASTIC") == "1"; });
  return is_elastic ? 1 : 0;
}

hvd_status hvd_get_host_updates(int32_t* changes) {
  return hvd::guarded([&] {
    int32_t& answer = hvd::required(changes, "changes");
    const auto runtime = Process::current().runtime();
    hvd::Session* session = runtime->session();
    const auto [has_removals, has_additions] =
        session == nullptr ? hvd::HostsChanged() : session->hosts_changed();
    answer = (has_removals ? HVD_HOSTS_REMOVED : 0) + (has_additions ? HVD_HOSTS_ADDED : 0);
  });
}

hvd_status hvd_report_state(int32_t event) {
  return hvd::guarded([&] {
    if (event != HVD_STATE_SYNCED && event != HVD_STATE_COMMITTED) {
      throw hvd::Error(hvd::ErrorKind::kInvalidArgument,
                       "the event must be HVD_STATE_SYNCED or HVD_STATE_COMMITTED");
    }
    const auto runtime = Process::current().runtime();
    if (auto* session = runtime->session()) session->report_state(event == HVD_STATE_COMMITTED);
  });
}

hvd_status hvd_warn_once(const char* topic, const char* text) {
  return hvd::guarded([&] {
    const std::string key = hvd::read_text(topic, "a warning's topic");
    const std::string words = hvd::read_text(text, "a warning's text");
    Process::current().runtime()->warn_once(key, words);
  });
}

hvd_status hvd_add_process_set(const int32_t* ranks, size_t count, hvd_process_set* set) {
  return hvd::guarded([&] {
    hvd_process_set& id = hvd::required(set, "set");
    std::vector<int> members = hvd::read_members(ranks, count);
    const hvd::ProgramMonitor::Waiting waiting(Process::current().program());
    id = Process::current().runtime()->process_sets().add(std::move(members));
  });
}

hvd_status hvd_add_process_set_among(const int32_t* ranks, size_t count, hvd_process_set* set) {
  return hvd::guarded([&] {
    hvd_process_set& id = hvd::required(set, "set");
    std::vector<int> members = hvd::read_members(ranks, count);
    id = Process::current().runtime()->process_sets().add_among_members(std::move(members));
  });
}

hvd_status hvd_remove_process_set(hvd_process_set set) {
  return hvd::guarded([&] {
    const hvd::ProgramMonitor::Waiting waiting(Process::current().program());
    Process::current().runtime()->process_sets().remove(set);
  });
}

hvd_status hvd_get_place_in_set(hvd_process_set set, int32_t* position, int32_t* size) {
  return hvd::guarded([&] {
    hvd::required(position, "position");
    hvd::required(size, "size");
    const auto found = Process::current().runtime()->process_sets().find(set);
    *position = found->members.own_index().value_or(-1);
    *size = found->members.size();
  });
}

hvd_status hvd_report_step(uint64_t optimizer) {
  return hvd::guarded([&] { Process::current().program().note_step(optimizer); });
}

hvd_status hvd_start_timeline(const char* path, int mark_cycles) {
  return hvd::guarded([&] {
    Process::current().runtime()->start_timeline(&hvd::required(path, "path"), mark_cycles != 0);
  });
}

hvd_status hvd_stop_timeline() {
  return hvd::guarded([] { Process::current().runtime()->stop_timeline(); });
}

hvd_status hvd_gpu_synchronize() {
  return hvd::guarded([] { Process::current().runtime()->gpu().synchronize(); });
}

hvd_status hvd_gpu_get_stream(int32_t device, void** stream) {
  return hvd::guarded([&] {
    void*& answer = hvd::required(stream, "stream");
    answer = hvd::library_stream_of(Process::current().gpus().open(device));
  });
}

hvd_status hvd_gpu_await_all_streams(int32_t device, void* stream) {
  return hvd::guarded([&] {
    Process::current().gpus().open(device).await_all_streams(
        static_cast<hvd::cuda::Stream>(stream));
  });
}

hvd_status hvd_gpu_find_device(const void* memory, int32_t* device) {
  return hvd::guarded([&] {
    int32_t& answer = hvd::required(device, "device");
    const std::byte& first = hvd::required(static_cast<const std::byte*>(memory), "memory");
    answer = Process::current().gpus().find_index(&first);
  });
}

hvd_status hvd_gpu_copy(int32_t device, void* to, const void* from, size_t bytes) {
  return hvd::guarded([&] {
    if (bytes == 0) return;
    std::byte& target = hvd::required(static_cast<std::byte*>(to), "to");
    const std::byte& source = hvd::required(static_cast<const std::byte*>(from), "from");
    const auto stream = Process::current().gpus().open(device).take_stream();
    stream->gpu().await_all_streams(stream->handle());
    stream->copy(&target, &source, bytes);
    stream->drain();
  });
}

hvd_status hvd_gpu_allocate(int32_t device, size_t bytes, void** memory) {
  return hvd::guarded([&] {
    void*& answer = hvd::required(memory, "memory");
    answer = nullptr;
    if (bytes == 0) return;
    hvd::Gpu& gpu = Process::current().gpus().open(device);
    answer = gpu.allocate(bytes, hvd::library_stream_of(gpu));
  });
}

hvd_status hvd_gpu_release(int32_t device, void* memory, void* to, size_t bytes, void* stream) {
  return hvd::guarded([&] {
    if (memory == nullptr) return;
    auto* source = static_cast<std::byte*>(memory);
    auto* target = static_cast<std::byte*>(to);
    if (bytes > 0) hvd::required(target, "to");
    hvd::Gpu& gpu = Process::current().gpus().open(device);
    gpu.copy(target, source, bytes, static_cast<hvd::cuda::Stream>(stream));
    gpu.free(source, static_cast<hvd::cuda::Stream>(stream));
  });
}

hvd_status hvd_gpu_set_allocator(const hvd_gpu_allocator* allocator) {
  return hvd::guarded([&] {
    std::shared_ptr<const hvd::GpuAllocator> own;
    if (allocator != nullptr) {
      own = std::make_shared<hvd::GpuAllocator>(hvd::GpuAllocator{
          std::bind_front(&hvd::required(allocator->allocate, "allocate"), allocator->context),
          std::bind_front(&hvd::required(allocator->release, "release"), allocator->context)});
    }
    Process::current().gpus().set_allocator(std::move(own));
  });
}

hvd_status hvd_add_nccl_folder(const char* folder) {
  return hvd::guarded(
      [&] { Process::current().gpus().add_nccl_folder(&hvd::required(folder, "folder")); });
}

int32_t hvd_nccl_version() {
  int32_t version = 0;
  hvd::guarded([&] { version = Process::current().gpus().find_nccl_version(); });
  return version;
}

hvd_status hvd_allocate_shared(size_t bytes, void** memory) {
  return hvd::guarded([&] {
    void*& result = hvd::required(memory, "memory");
    result = nullptr;
    if (bytes > 0) result = Process::current().heap().allocate(bytes);
  });
}

hvd_status hvd_free_shared(void* memory) {
  return hvd::guarded([&] {
    if (memory != nullptr) Process::current().heap().free(static_cast<std::byte*>(memory));
  });
}

void* hvd_allocate_with_malloc(void* context, size_t index, const int64_t* shape, int32_t ndim,
                               size_t bytes) {
  if (context == nullptr || shape == nullptr || ndim < 1) return nullptr;
  hvd_allocation& allocation = static_cast<hvd_allocation*>(context)[index];
  allocation = {.memory = std::malloc(bytes), .rows = shape[0]};
  return allocation.memory;
}

hvd_status hvd_allreduce(const hvd_tensor* tensors, size_t count, const hvd_options* options,
                         hvd_request* request) {
  return hvd::launch({Collective::kAllreduce, tensors, count, options}, request);
}

hvd_status hvd_allgather(const hvd_tensor* tensors, size_t count, const hvd_options* options,
                         hvd_request* request) {
  return hvd::launch({Collective::kAllgather, tensors, count, options}, request);
}

hvd_status hvd_broadcast(const hvd_tensor* tensors, size_t count, int32_t root,
                         const hvd_options* options, hvd_request* request) {
  return hvd::launch({Collective::kBroadcast, tensors, count, options, root}, request);
}

hvd_status hvd_alltoall(const hvd_tensor* tensor, const int64_t* send_rows, int64_t* received_rows,
                        const hvd_options* options, hvd_request* request) {
  return hvd::launch({Collective::kAlltoall, tensor, 1, options, 0, send_rows, received_rows},
                     request);
}

hvd_status hvd_reducescatter(const hvd_tensor* tensors, size_t count, const hvd_options* options,
                             hvd_request* request) {
  return hvd::launch({Collective::kReducescatter, tensors, count, options}, request);
}

hvd_status hvd_barrier(const hvd_options* options, hvd_request* request) {
  return hvd::launch({.kind = Collective::kBarrier, .options = options}, request);
}

hvd_status hvd_join(int32_t* last_rank, const hvd_options* options, hvd_request* request) {
  return hvd::launch({.kind = Collective::kJoin, .options = options, .found_rank = last_rank},
                     request);
}

hvd_status hvd_send(const hvd_tensor* tensor, int32_t peer, const hvd_options* options,
                    hvd_request* request) {
  return hvd::launch({Collective::kSend, tensor, 1, options, peer}, request);
}

hvd_status hvd_recv(const hvd_tensor* tensor, int32_t peer, const hvd_options* options,
                    hvd_request* request) {
  return hvd::launch({Collective::kReceive, tensor, 1, options, peer}, request);
}

hvd_status hvd_recv_any(const hvd_tensor* tensor, int32_t* sender, const hvd_options* options,
                        hvd_request* request) {
  return hvd::launch({.kind = Collective::kReceive,
                      .tensors = tensor,
                      .count = 1,
                      .options = options,
                      .found_rank = sender,
                      .is_from_any_rank = true},
                     request);
}

hvd_status hvd_wait(hvd_request request, int64_t timeout_ms) {
  return hvd_wait_or_demand(request, timeout_ms, nullptr, 0);
}

hvd_status hvd_wait_or_demand(hvd_request request, int64_t limit_ms, char* name, size_t capacity) {
  return hvd::wait_for(Process::Waiter::kHost, request, limit_ms, name, capacity);
}

hvd_status hvd_wait_on_stream(hvd_request request, int64_t limit_ms, char* name, size_t capacity) {
  return hvd::wait_for(Process::Waiter::kStream, request, limit_ms, name, capacity);
}

hvd_status hvd_poll(hvd_request request, int* finished) {
  return hvd::guarded([&] {
    int& answer = hvd::required(finished, "finished");
    answer = Process::current().poll(request) ? 1 : 0;
  });
}

hvd_status hvd_find_missing_ranks(hvd_request request, int32_t* ranks, size_t capacity,
                                  size_t* count) {
  return hvd::guarded([&] {
    size_t& answer = hvd::required(count, "count");
    if (capacity > 0) hvd::required(ranks, "ranks");
    const std::vector<int> missing = Process::current().find_missing(request);
    std::copy_n(missing.begin(), std::min(capacity, missing.size()), ranks);
    answer = missing.size();
  });
}
