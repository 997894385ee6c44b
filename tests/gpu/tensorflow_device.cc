// A "GPU" for a real TensorFlow, as a pluggable device whose memory and streams are the double's.
//
// Its only kernel, DeepCopy, stands for all of TensorFlow's: it queues work and returns at once.
// TensorFlow's GPU 0 is the double's device HOROVOD_LOCAL_RANK, as after set_visible_devices.
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "double/control.h"
#include "tensorflow/c/experimental/stream_executor/stream_executor.h"
#include "tensorflow/c/kernels.h"

// NOLINTBEGIN(readability-identifier-naming): TensorFlow's own names.
struct SP_Event_st {
  SP_Stream stream = nullptr;
};

namespace {

using Device = const SP_Device*;
using Memory = SP_DeviceMemoryBase;
using Status = std::unique_ptr<TF_Status, decltype(&TF_DeleteStatus)>;
using Tensor = std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)>;

// NOLINTNEXTLINE(concurrency-mt-unsafe)
const int device = std::stoi(std::getenv("HOROVOD_LOCAL_RANK"));

template <typename Result, typename... Parameters>
void do_nothing_in(Result (*&function)(Parameters...)) {
  function = [](Parameters...) { return Result(); };
}

template <typename... Functions>
void do_nothing(Functions&... functions) {
  (do_nothing_in(functions), ...);
}

void add_memory(SP_StreamExecutor& it) {
  it.allocate = [](Device, std::uint64_t size, std::int64_t, Memory* memory) {
    memory->opaque = simgpu_allocate(device, size, nullptr);
    memory->size = size;
    simgpu_synchronize(device, nullptr);
  };
  it.host_memory_allocate = [](Device, std::uint64_t size) {
    return std::aligned_alloc(256, size);
  };
  it.device_memory_usage = [](Device, std::int64_t* free, std::int64_t* total) -> TF_Bool {
    *free = *total = std::int64_t{2} << 30;
    return 1;
  };
  it.memcpy_dtoh = [](Device, SP_Stream stream, void* to, const Memory* from, std::uint64_t size,
                      TF_Status*) { simgpu_read(to, from->opaque, size, stream); };
  it.memcpy_htod = [](Device, SP_Stream stream, Memory* to, const void* from, std::uint64_t size,
                      TF_Status*) { simgpu_write(to->opaque, from, size, stream); };
  it.memcpy_dtod = [](Device, SP_Stream stream, Memory* to, const Memory* from, std::uint64_t size,
                      TF_Status*) { simgpu_copy(to->opaque, from->opaque, size, stream); };
  do_nothing(it.deallocate, it.host_memory_deallocate, it.get_allocator_stats, it.sync_memcpy_dtoh,
             it.sync_memcpy_htod, it.sync_memcpy_dtod, it.mem_zero, it.memset, it.memset32);
}

void add_streams(SP_StreamExecutor& it) {
  it.create_stream = [](Device, SP_Stream* stream, TF_Status*) {
    *stream = static_cast<SP_Stream>(simgpu_create_stream(device));
  };
  it.create_stream_dependency = [](Device, SP_Stream stream, SP_Stream other, TF_Status*) {
    simgpu_wait_stream(device, stream, other);
  };
  it.create_event = [](Device, SP_Event* event, TF_Status*) { *event = new SP_Event_st; };
  it.destroy_event = [](Device, SP_Event event) { delete event; };
  it.record_event = [](Device, SP_Stream stream, SP_Event event, TF_Status*) {
    event->stream = stream;
  };
  it.wait_for_event = [](Device, SP_Stream stream, SP_Event event, TF_Status*) {
    simgpu_wait_stream(device, stream, event->stream);
  };
  it.get_event_status = [](Device, SP_Event event) {
    simgpu_synchronize(device, event->stream);
    return SE_EVENT_COMPLETE;
  };
  it.block_host_until_done = [](Device, SP_Stream stream, TF_Status*) {
    simgpu_synchronize(device, stream);
  };
  it.host_callback = [](Device, SP_Stream stream, SE_StatusCallbackFn callback,
                        void* argument) -> TF_Bool {
    simgpu_synchronize(device, stream);
    callback(argument, Status(TF_NewStatus(), TF_DeleteStatus).get());
    return 1;
  };
  do_nothing(it.destroy_stream, it.get_stream_status, it.block_host_for_event,
             it.synchronize_all_activity, it.create_timer, it.destroy_timer, it.start_timer,
             it.stop_timer);
}

void deep_copy(void* /*kernel*/, TF_OpKernelContext* context) {
  const Status status(TF_NewStatus(), TF_DeleteStatus);
  TF_Tensor* borrowed = nullptr;
  TF_GetInput(context, 0, &borrowed, status.get());
  const Tensor input(borrowed, TF_DeleteTensor);
  const int ndim = TF_NumDims(borrowed);
  std::vector<std::int64_t> shape(ndim);
  for (int axis = 0; axis < ndim; ++axis) shape[axis] = TF_Dim(borrowed, axis);
  const std::size_t bytes = TF_TensorByteSize(borrowed);
  const Tensor output(TF_AllocateOutput(context, 0, TF_TensorType(borrowed), shape.data(), ndim,
                                        bytes, status.get()),
                      TF_DeleteTensor);
  simgpu_copy(TF_TensorData(output.get()), TF_TensorData(borrowed), bytes,
              TF_GetStream(context, status.get()));
}

}  // namespace

extern "C" {

SIMGPU_API void SE_InitPlugin(SE_PlatformRegistrationParams* parameters, TF_Status* /*status*/) {
  SP_Platform& platform = *parameters->platform;
  platform.name = "DOUBLE";
  platform.type = "GPU";
  // TensorFlow's own allocator hands out memory again while queued work still uses it.
  platform.use_bfc_allocator = 1;
  platform.force_memory_growth = 1;

  SP_PlatformFns& it = *parameters->platform_fns;
  it.get_device_count = [](const SP_Platform*, int* count, TF_Status*) { *count = 1; };
  it.create_stream_executor = [](const SP_Platform*, SE_CreateStreamExecutorParams* made,
                                 TF_Status*) {
    add_memory(*made->stream_executor);
    add_streams(*made->stream_executor);
  };
  it.create_timer_fns = [](const SP_Platform*, SP_TimerFns* timer, TF_Status*) {
    do_nothing(timer->nanoseconds);
  };
  do_nothing(it.create_device, it.destroy_device, it.create_device_fns, it.destroy_device_fns,
             it.destroy_stream_executor, it.destroy_timer_fns, parameters->destroy_platform,
             parameters->destroy_platform_fns);
}

SIMGPU_API void TF_InitKernel() {
  TF_RegisterKernelBuilder("DeepCopy",
                           TF_NewKernelBuilder("DeepCopy", "GPU", nullptr, deep_copy, nullptr),
                           Status(TF_NewStatus(), TF_DeleteStatus).get());
}

// Returns the custom call that XLA would use for an allreduce on CUDA. `library` holds XLA's
// registry.
SIMGPU_API void* find_custom_call(void* library) {
  const auto global =
      reinterpret_cast<void* (*)()>(::dlsym(library, "_ZN3xla24CustomCallTargetRegistry6GlobalEv"));
  const auto look_up = reinterpret_cast<void* (*)(void*, const std::string&, const std::string&)>(
      ::dlsym(library,
              "_ZNK3xla24CustomCallTargetRegistry6LookupERKNSt7__cxx1112basic_stringIcSt11char_"
              "traitsIcESaIcEEES8_"));
  return look_up(global(), "horovod_allreduce", "CUDA");
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
