// Marks a thread as being inside the library.
#pragma once

namespace hvd {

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
