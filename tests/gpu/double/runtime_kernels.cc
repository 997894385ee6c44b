// The kernels of a program on the simulated CUDA runtime.
//
// Compiled kernels cannot run, so launching one is a violation. Instead, tests/gpu/simulated_cuda
// computes PyTorch's operators on the CPU, on the memory that simgpu_kernel_access shows it.
#include <algorithm>

#include "memory.h"
#include "runtime.h"

namespace simgpu::runtime {
namespace {

struct Dim3 {
  unsigned x, y, z;
};

// What is written between <<< and >>>.
struct Configuration {
  Dim3 grid;
  Dim3 block;
  std::size_t shared_bytes;
  void* stream;
};
thread_local Configuration next_launch;

struct Kernel {
  const void* function;
  const char* name;
};

std::string_view name_of_kernel(const void* function) {
  const auto& kernels = lasting<std::deque<Kernel>>();
  const auto found = std::ranges::find(kernels, function, &Kernel::function);
  return found == kernels.end() ? "without a name" : found->name;
}

Error launch(const void* function, void** arguments, void* stream) {
  return call("cudaLaunchKernel", [&] {
    const std::string_view name = name_of_kernel(function);
    require(name.find("spin_kernel") != std::string_view::npos, "the kernel ", name,
            " cannot run: override its operator in tests/gpu/simulated_cuda/operators.py");
    // This is torch.cuda._sleep. Its argument counts the cycles of a clock of 1 GHz.
    const std::chrono::nanoseconds length(*static_cast<const std::int64_t*>(arguments[0]));
    enqueue_pause(stream_of(stream), length);
  });
}

}  // namespace

extern "C" {

// Records that a kernel on `stream` reads or writes these bytes, blocks until the stream reaches
// that kernel, and returns a host pointer to the bytes. Blocking here does not count as host
// synchronization, so races are checked as if the kernel had only been queued. Returns null after a
// violation.
SIMGPU_API void* simgpu_kernel_access(int device, void* stream_handle, Address address,
                                      std::size_t size, bool is_write, const char* kernel) {
  void* bytes = nullptr;
  enter(__func__, [&] {
    Stream& stream = find_stream(stream_handle, device);
    const Range range = device_range(address, size, device);
    const std::string& name = *lasting<std::set<std::string>>().emplace(kernel).first;
    enqueue_empty_step(stream);
    (is_write ? note_write : note_read)(stream, range, name);
    wait_until([turn = mark(stream)] { return turn.is_reached(); });
    bytes = range.data();
  });
  return bytes;
}

// NOLINTBEGIN(readability-identifier-naming): the runtime's own names.

// A library registers its kernels as it is loaded. Only their names are kept.
SIMGPU_API void* __cudaRegisterFatBinary(void* binary) { return binary; }
SIMGPU_API void __cudaRegisterFatBinaryEnd() {}
SIMGPU_API void __cudaUnregisterFatBinary() {}
SIMGPU_API void __cudaRegisterVar() {}
SIMGPU_API void __cudaRegisterManagedVar() {}

SIMGPU_API void __cudaRegisterFunction(void* /*binary*/, const void* function, const char* name) {
  const std::lock_guard lock(world().mutex);
  lasting<std::deque<Kernel>>().push_back({function, name});
}

SIMGPU_API unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, std::size_t shared_bytes,
                                                void* stream) {
  next_launch = {grid, block, shared_bytes, stream};
  return 0;
}

SIMGPU_API Error __cudaPopCallConfiguration(Dim3* grid, Dim3* block, std::size_t* shared_bytes,
                                            void** stream) {
  *grid = next_launch.grid;
  *block = next_launch.block;
  *shared_bytes = next_launch.shared_bytes;
  *stream = next_launch.stream;
  return kSuccess;
}

SIMGPU_API Error __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return kSuccess;
}

SIMGPU_API Error __cudaLaunchKernel(const void* kernel, Dim3 /*grid*/, Dim3 /*block*/,
                                    void** arguments, std::size_t /*shared_bytes*/, void* stream) {
  return launch(kernel, arguments, stream);
}

SIMGPU_API Error cudaLaunchKernel(const void* function, Dim3 /*grid*/, Dim3 /*block*/,
                                  void** arguments, std::size_t /*shared_bytes*/, void* stream) {
  return launch(function, arguments, stream);
}

SIMGPU_API Error cudaLaunchKernelExC(const Configuration* configuration, const void* function,
                                     void** arguments) {
  return launch(function, arguments, configuration->stream);
}

// NOLINTEND(readability-identifier-naming)
}  // extern "C"

}  // namespace simgpu::runtime
