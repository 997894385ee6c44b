// The device queries that PyTorch makes to the CUDA runtime, the driver and NVML.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bitset>
#include <cstdlib>

#include "runtime.h"

namespace simgpu::runtime {
namespace {

constexpr int kNvmlNotSupported = 3;

// CUDA 13's cudaDeviceProp. The arrays named `unused` stand for fields that are left at 0.
struct Properties {
  std::array<char, 256> name{"Simulated GPU"};
  std::array<unsigned char, 16> uuid{};
  std::array<int, 3> unused_luid{};
  std::size_t memory = 0;
  std::size_t shared_memory_per_block = 48 << 10;
  int registers_per_block = 64 << 10;
  int warp_size = 32;
  std::size_t pitch = 0x7fffffff;
  int threads_per_block = 1024;
  std::array<int, 3> block_size{1024, 1024, 64};
  std::array<int, 3> grid_size{0x7fffffff, 65535, 65535};
  std::size_t constant_memory = 64 << 10;
  int major = 9;
  int minor = 0;
  std::array<std::size_t, 2> texture_alignments{512, 32};
  int multiprocessors = 132;
  std::array<int, 45> unused_texture_limits{};
  int pci_bus = 0;
  std::array<int, 8> unused_bus_and_caches{};
  int threads_per_multiprocessor = 2048;
  std::array<int, 100> unused_features{};
};
static_assert(sizeof(Properties) == 1008);

// The devices on which the runtime has created a context.
std::bitset<kMaxDevices>& active_devices() { return lasting<std::bitset<kMaxDevices>>(); }

// CUDA_VISIBLE_DEVICES only limits the number of devices. The first ones are always visible.
int count_visible_devices() {
  const auto all = static_cast<int>(option("devices"));
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  if (list == nullptr) return all;
  std::istringstream entries(list);
  int count = 0;
  for (int index = 0; entries >> index && index >= 0 && index < all; entries.ignore()) ++count;
  return std::min(count, all);
}

void activate(int device) {
  set_device(device);
  active_devices().set(device);
}

Error call_missing_function() {
  return call("a function of the driver", [] { require(false, "it is not simulated"); });
}

}  // namespace

int use_device() {
  if (!has_context()) activate(0);
  return current_device();
}

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's own names.
extern "C" {

SIMGPU_API Error cudaGetDeviceCount(int* count) {
  return call(__func__, [&](Error& error) {
    *count = count_visible_devices();
    if (*count == 0) error = kNoDevice;
  });
}

SIMGPU_API Error cudaGetDevice(int* device) {
  return call(__func__, [&] { *device = has_context() ? current_device() : 0; });
}

SIMGPU_API Error cudaSetDevice(int device) {
  return call(__func__, [&](Error& error) {
    if (device < 0 || device >= count_visible_devices()) error = kInvalidDevice;
    if (error == kSuccess) activate(device);
  });
}

SIMGPU_API Error cudaDeviceSynchronize() {
  return call(__func__, [] { synchronize_device(use_device()); });
}

SIMGPU_API Error cudaGetDeviceProperties(Properties* properties, int device) {
  return call(__func__, [&] {
    check_device(device);
    *properties = {.memory = static_cast<std::size_t>(option("memory_mib")) << 20U,
                   .pci_bus = device + 1};
    properties->uuid.back() = static_cast<unsigned char>(device + 1);
  });
}

// Every attribute is 0, which for most of them means that the device lacks the feature.
SIMGPU_API Error cudaDeviceGetAttribute(int* value, int /*attribute*/, int device) {
  return call(__func__, [&] {
    check_device(device);
    *value = 0;
  });
}

SIMGPU_API Error cudaDeviceCanAccessPeer(int* can_access, int /*device*/, int /*peer*/) {
  *can_access = 0;
  return kSuccess;
}

// PyTorch looks up many functions of the driver that it never calls, and needs to find them all.
SIMGPU_API Error cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                                  unsigned /*version*/, std::uint64_t /*flags*/,
                                                  int* status) {
  // Without these, PyTorch adds nothing from the driver's log to its error messages.
  if (std::string_view(name).starts_with("cuLogs")) {
    *function = nullptr;
  } else {
    *function = dlsym(RTLD_DEFAULT, name);
    if (*function == nullptr) *function = reinterpret_cast<void*>(call_missing_function);
  }
  if (status != nullptr) *status = *function == nullptr ? 1 : 0;
  return kSuccess;
}

SIMGPU_API Error cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  return enter(__func__, [&] {
    check_device(device);
    *flags = 0;
    *is_active = active_devices().test(device) ? 1 : 0;
  });
}

SIMGPU_API int nvmlInit() { return 0; }
SIMGPU_API int nvmlInit_v2() { return 0; }

SIMGPU_API int nvmlDeviceGetCount_v2(unsigned* count) {
  return enter(__func__, [&] { *count = static_cast<unsigned>(option("devices")); });
}

// PyTorch calls these two for its message when memory runs out.
SIMGPU_API int nvmlDeviceGetHandleByPciBusId_v2(const char* /*id*/, void** device) {
  *device = nullptr;
  return 0;
}

SIMGPU_API int nvmlDeviceGetComputeRunningProcesses(void* /*device*/, unsigned* count,
                                                    void* /*processes*/) {
  *count = 0;
  return 0;
}

// PyTorch only needs to find these.
SIMGPU_API int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
SIMGPU_API int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }
SIMGPU_API int nvmlSystemGetCudaDriverVersion_v2() { return kNvmlNotSupported; }

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace simgpu::runtime
