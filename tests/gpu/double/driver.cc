// The functions of the simulated CUDA driver.
#include <array>
#include <cstdio>

#include "backends/gpu/cuda_api.h"
#include "backends/gpu/kernels/elements.h"
#include "control.h"
#include "launch.h"
#include "memory.h"

namespace cuda = hvd::cuda;
using namespace simgpu;
using cuda::Result;

// NOLINTBEGIN(readability-identifier-naming): the driver's own names.
struct CUctx_st {
  int retained = 0;
};
struct CUevent_st {
  int device;
  Mark mark;
};
struct CUfunc_st {
  int device;
  decltype(&launch_pack) launch;
};
struct CUmod_st {
  std::string ptx;
  CUfunc_st pack;
  CUfunc_st adasum;
};

namespace {

constexpr Result kOutOfMemory = 2;
constexpr Result kNoDevice = 100;
constexpr Result kInvalidDevice = 101;
constexpr Result kNotSupported = 801;
constexpr int kHighestPriority = -5;

struct Driver {
  bool is_initialized = false;
  std::array<CUctx_st, kMaxDevices> contexts;
  std::map<cuda::Event, std::unique_ptr<CUevent_st>> events;
  std::deque<CUmod_st> modules;
};
Driver& driver() { return lasting<Driver>(); }

thread_local int capture_mode = 0;

// The body sets `result` for a failure that is not the caller's mistake, and so is no violation.
Result call(std::string_view function, const std::function<void(Result&)>& body) {
  Result result = cuda::kSuccess;
  const Result refusal = enter(function, [&] {
    require(driver().is_initialized, "cuInit has not succeeded");
    body(result);
  });
  return refusal != 0 ? refusal : result;
}

Result call(std::string_view function, const std::function<void()>& body) {
  return call(function, [&](Result&) { body(); });
}

Stream& current_stream(cuda::Stream handle) { return find_stream(handle, current_device()); }

CUevent_st& find_event(cuda::Event event) {
  require(driver().events.contains(event), event, " is not an event, or has been destroyed");
  return *event;
}

}  // namespace

// The function table refers to its types from within this namespace.
namespace hvd::cuda {
extern "C" {

// A definition that disagrees with the table does not compile.
#define SIMGPU_DECLARE(member, symbol, parameters) SIMGPU_API Result symbol parameters;
HVD_CUDA_FUNCTIONS(SIMGPU_DECLARE)

Result cuInit(unsigned flags) {
  Result result = kInvalidValue;
  enter(__func__, [&] {
    require(flags == 0, "the flags must be 0");
    result = static_cast<Result>(option("init_error"));
    if (result == kSuccess && option("devices") == 0) result = kNoDevice;
    if (result == kSuccess) driver().is_initialized = true;
  });
  return result;
}

Result cuDriverGetVersion(int* version) {
  return enter(__func__, [&] { *version = static_cast<int>(option("driver_version")); });
}

Result cuGetErrorString(Result result, const char** description) {
  constexpr std::array<std::pair<Result, const char*>, 11> kTexts{
      {{0, "no error"},
       {kInvalidValue, "invalid argument"},
       {kOutOfMemory, "out of memory"},
       {kStubLibrary, "CUDA driver is a stub library"},
       {kNoDevice, "no CUDA-capable device is detected"},
       {kInvalidDevice, "invalid device ordinal"},
       {201, "invalid device context"},
       {218, "a PTX JIT compilation failed"},
       {221, "PTX JIT compiler library not found"},
       {222, "the provided PTX was compiled with an unsupported toolchain."},
       {kNotSupported, "operation not supported"}}};
  *description = nullptr;
  const std::lock_guard lock(world().mutex);
  // Every function of the driver's stub library returns the same error, even this one.
  if (option("init_error") == kStubLibrary) return kStubLibrary;
  for (const auto& [code, words] : kTexts) {
    if (code == result) *description = words;
  }
  return *description == nullptr ? kInvalidValue : kSuccess;
}

Result cuDeviceGetCount(int* count) {
  return call(__func__, [&] { *count = static_cast<int>(option("devices")); });
}

Result cuDeviceGet(Device* device, int ordinal) {
  return call(__func__, [&](Result& result) {
    if (ordinal < 0 || ordinal >= option("devices")) result = kInvalidDevice;
    if (result == kSuccess) *device = ordinal;
  });
}

Result cuDeviceGetAttribute(int* value, int attribute, Device device) {
  return call(__func__, [&] {
    check_device(device);
    require(attribute == kAttributeMemoryPools, "attribute ", attribute, " is not simulated");
    *value = static_cast<int>(option("memory_pools"));
  });
}

Result cuDeviceGetPCIBusId(char* id, int length, Device device) {
  return call(__func__, [&] {
    check_device(device);
    require(length >= 13, "a bus id needs 13 bytes");
    std::snprintf(id, length, "0000:%02X:00.0", device + 1);
  });
}

Result cuDevicePrimaryCtxRetain(Context* context, Device device) {
  return call(__func__, [&] {
    check_device(device);
    *context = &driver().contexts[device];
    ++(*context)->retained;
  });
}

Result cuDevicePrimaryCtxRelease_v2(Device device) {
  return call(__func__, [&] {
    require(device >= 0 && device < kMaxDevices && driver().contexts[device].retained > 0,
            "the context of device ", device, " is not retained");
    --driver().contexts[device].retained;
  });
}

Result cuCtxPushCurrent_v2(Context context) {
  return call(__func__, [&] {
    int device = 0;
    while (device < kMaxDevices && context != &driver().contexts[device]) ++device;
    require(device < kMaxDevices && context->retained > 0, context, " is not a retained context");
    push_device(device);
  });
}

Result cuCtxPopCurrent_v2(Context* context) {
  return call(__func__, [&] {
    const int device = pop_device();
    if (context != nullptr) *context = &driver().contexts[device];
  });
}

Result cuCtxSynchronize() {
  return call(__func__, [&] { synchronize_device(current_device()); });
}

SIMGPU_API Result cuCtxRecordEvent(Context context, Event event) {
  return call(__func__, [&] {
    require(option("driver_version") >= kFirstDriverWithContextEvents, "this driver lacks it");
    const int device = find_event(event).device;
    require(context == &driver().contexts[device], "the event is of another context");
    event->mark = mark_device(device);
  });
}

Result cuPointerGetAttribute(void* value, int attribute, Address address) {
  return call(__func__, [&] {
    require(attribute == kPointerDeviceIndex, "attribute ", attribute, " is not simulated");
    *static_cast<int*>(value) = find_allocation(address).device;
  });
}

Result cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return call(__func__, [&] {
    current_device();
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = kHighestPriority;
  });
}

Result cuStreamCreateWithPriority(Stream* stream, unsigned flags, int /*priority*/) {
  return call(__func__, [&] {
    require(flags == kStreamNonBlocking, "the stream would hold up the default stream");
    *stream = reinterpret_cast<Stream>(&create_stream(current_device(), true));
    ++counter("live_streams");
  });
}

Result cuStreamDestroy_v2(Stream handle) {
  return call(__func__, [&] {
    auto& stream = find_any_stream(handle, 0);
    require(stream.is_library, stream.name, " is not the caller's");
    stream.is_destroyed = true;
    --counter("live_streams");
  });
}

Result cuStreamIsCapturing(Stream stream, int* status) {
  return call(__func__, [&] {
    *status = !current_stream(stream).is_library && option("capturing") != 0 ? 1 : 0;
  });
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
  return call(__func__, [&] { std::swap(*mode, capture_mode); });
}

Result cuStreamWaitEvent(Stream handle, Event event, unsigned flags) {
  return call(__func__, [&] {
    require(flags == 0, "the flags must be 0");
    auto& stream = current_stream(handle);
    const Mark& end = find_event(event).mark;
    require(end.stream != nullptr, "the event was never recorded, so this waits for nothing");
    if (option(stream.is_library ? "ignore_library_waits" : "ignore_user_waits") != 0) return;
    make_wait(stream, end);
  });
}

Result cuEventCreate(Event* event, unsigned flags) {
  return call(__func__, [&] {
    require(flags <= (kEventBlockingSync | kEventDisableTiming), "unknown flags");
    auto made = std::make_unique<CUevent_st>(CUevent_st{current_device(), {}});
    *event = made.get();
    driver().events[*event] = std::move(made);
    ++counter("live_events");
  });
}

Result cuEventRecord(Event event, Stream handle) {
  return call(__func__, [&] {
    auto& stream = current_stream(handle);
    require(find_event(event).device == stream.device, "an event of device ", event->device,
            " is recorded on ", stream.name);
    event->mark = mark(stream);
  });
}

// Only a watchdog thread relaxes its capture mode. Its queries do not count as synchronization,
// because they could hide a missing wait.
Result cuEventQuery(Event event) {
  return call(__func__, [&](Result& result) {
    const bool is_relaxed = capture_mode == kCaptureModeRelaxed;
    require(is_relaxed || option("capturing") == 0, "it spoils another thread's graph capture");
    const Mark& end = find_event(event).mark;
    if (!end.is_reached()) {
      result = kNotReady;
    } else if (!is_relaxed) {
      synchronize(end);
    }
  });
}

Result cuEventSynchronize(Event event) {
  return call(__func__, [&] {
    ++counter("host_waits");
    synchronize(Mark(find_event(event).mark));  // A copy, as it may be recorded again meanwhile.
  });
}

Result cuEventDestroy_v2(Event event) {
  return call(__func__, [&] {
    driver().events.erase(&find_event(event));
    --counter("live_events");
  });
}

Result cuMemAlloc_v2(Address* address, std::size_t size) {
  return call(__func__, [&](Result& result) {
    *address = allocate(Owner::kDriver, current_device(), size, nullptr);
    if (*address == 0) result = kOutOfMemory;
  });
}

Result cuMemFree_v2(Address address) {
  return call(__func__, [&] {
    current_device();
    // For memory from a pool, the driver assumes that all uses have finished.
    const Allocation& allocation = find_allocation(address);
    if (allocation.stream == nullptr) synchronize_device(allocation.device);
    deallocate(Owner::kDriver, address, nullptr);
  });
}

Result cuMemAllocAsync(Address* address, std::size_t size, Stream handle) {
  return call(__func__, [&](Result& result) {
    auto& stream = current_stream(handle);
    if (option("memory_pools") == 0) {
      result = kNotSupported;
      return;
    }
    *address = size == 0 ? 0 : allocate(Owner::kDriver, stream.device, size, &stream);
    if (*address == 0 && size > 0) result = kOutOfMemory;
  });
}

Result cuMemFreeAsync(Address address, Stream stream) {
  return call(__func__, [&] {
    require(option("memory_pools") != 0 || find_allocation(address).stream != nullptr,
            "the device has no memory pools");
    deallocate(Owner::kDriver, address, &current_stream(stream));
  });
}

Result cuMemHostAlloc(void** pointer, std::size_t size, unsigned /*flags*/) {
  return call(__func__, [&](Result& result) {
    *pointer = kernels::at<void>(allocate(Owner::kPinned, current_device(), size, nullptr));
    if (*pointer == nullptr) result = kOutOfMemory;
  });
}

Result cuMemFreeHost(void* pointer) {
  return call(__func__, [&] {
    synchronize_device(current_device());
    deallocate(Owner::kPinned, address_of(pointer), nullptr);
  });
}

Result cuMemcpyHtoDAsync_v2(Address to, const void* from, std::size_t size, Stream stream) {
  return call(__func__, [&] {
    ++counter("uploads");
    upload(current_stream(stream), to, from, size);
  });
}

Result cuMemcpyDtoHAsync_v2(void* to, Address from, std::size_t size, Stream stream) {
  return call(__func__, [&] {
    ++counter("downloads");
    if (download(current_stream(stream), to, from, size)) ++counter("host_waits");
  });
}

Result cuMemcpyDtoDAsync_v2(Address to, Address from, std::size_t size, Stream stream) {
  return call(__func__, [&] {
    ++counter("copies");
    copy(current_stream(stream), to, from, size);
  });
}

Result cuMemsetD8Async(Address to, unsigned char value, std::size_t size, Stream stream) {
  return call(__func__, [&] {
    upload(current_stream(stream), to, std::vector<unsigned char>(size, value).data(), size);
  });
}

Result cuModuleLoadData(Module* module, const void* image) {
  return call(__func__, [&](Result& result) {
    const int device = current_device();
    const std::string ptx = static_cast<const char*>(image);
    for (const char* word : {".version ", ".target ", ".entry "}) {
      require(ptx.find(word) != std::string::npos, "the image is not PTX: it has no ", word);
    }
    result = static_cast<Result>(option("module_error"));
    if (result != kSuccess) return;
    driver().modules.push_back({ptx, {device, launch_pack}, {device, launch_adasum}});
    *module = &driver().modules.back();
  });
}

Result cuModuleGetFunction(Function* function, Module module, const char* name) {
  return call(__func__, [&] {
    require(module != nullptr && module->pack.device == current_device(),
            "the module is not of the current context");
    require(module->ptx.find(text(".entry ", name, "(")) != std::string::npos,
            "the module has no entry ", name);
    const std::string_view wanted = name;
    require(wanted == "hvd_pack" || wanted == "hvd_adasum", name, " is not simulated");
    *function = wanted == "hvd_pack" ? &module->pack : &module->adasum;
  });
}

Result cuLaunchKernel(Function function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      Stream stream, void** parameters, void** extra) {
  return call(__func__, [&] {
    require(function != nullptr && function->device == current_device(),
            "the function is not of the current context");
    require(grid_x >= 1 && grid_x < (1U << 31U) && grid_y == 1 && grid_z == 1, "a grid of ", grid_x,
            " x ", grid_y, " x ", grid_z);
    require(block_x == kernels::kBlockThreads && block_y == 1 && block_z == 1, "a block of ",
            block_x, " x ", block_y, " x ", block_z);
    require(shared_bytes == 0 && parameters != nullptr && extra == nullptr,
            "the kernels take one parameter, and no shared memory");
    function->launch(current_stream(stream), grid_x, parameters[0]);
  });
}

}  // extern "C"
}  // namespace hvd::cuda
// NOLINTEND(readability-identifier-naming)
