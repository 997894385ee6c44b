// Marks a thread as being inside the library, for an exit() that interrupts it there.
#pragma once

namespace hvd {

// A signal handler or an allocator may call exit(). A shutdown from the exit handler would then
// wait for the very call that it has interrupted.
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
