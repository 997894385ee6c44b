// Checks the arguments of the C functions, and turns them into an Operation or a JoinRequest.
#pragma once

#include <hvd.h>

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "runtime/bootstrap/bootstrap.h"
#include "runtime/engine/process_sets.h"

namespace hvd {

class GpuStream;

// The arguments of any collective's C function.
struct Call {
  Collective kind = Collective::kBarrier;
  const hvd_tensor* tensors = nullptr;
  std::size_t count = 0;
  const hvd_options* options = nullptr;
  std::int32_t root = 0;
  const std::int64_t* send_rows = nullptr;
  std::int64_t* received_rows = nullptr;
  std::int32_t* found_rank = nullptr;
  bool is_from_any_rank = false;
};

// Both throw an Error of kind kInvalidArgument that names the fault.
const hvd_options& options_of(const Call& call);
// `operation` is new, or has finished. If the call repeats it, it keeps its description.
void read_operation(const Call& call, const ProcessSet& set, GpuContext& gpu, Operation& operation);

// Throws an Error of that kind too, unless `struct_size` is a size of the struct that this library
// knows.
void check_struct_size(std::size_t struct_size, std::size_t known_size, std::string_view type);

// While this thread runs the allocator of a GPU operation, returns that operation's stream.
// Otherwise null.
const GpuStream* allocating_stream();

// Checks the options of hvd_init, which may be null. The request borrows them. Throws an Error of
// kind kInvalidArgument.
JoinRequest read_init_options(const hvd_init_options* options);

// Marks a thread as being inside the library.
// A signal handler or an allocator may call exit() there. The exit handler must then not shut down,
// since it would wait for the very call that it has interrupted.
class LibraryCall {
 public:
  LibraryCall() { ++depth(); }
  LibraryCall(const LibraryCall&) = delete;
  LibraryCall& operator=(const LibraryCall&) = delete;
  ~LibraryCall() { --depth(); }

  static bool is_on_this_thread() { return depth() > 0; }

 private:
  static int& depth() {
    thread_local int calls = 0;
    return calls;
  }
};

}  // namespace hvd
