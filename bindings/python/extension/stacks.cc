#include "stacks.h"

#include <hvd.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstddef>
#include <exception>
#include <mutex>
#include <new>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

namespace hvd::python {
namespace {

// Running Python code gives the GIL up within milliseconds, and the launcher waits for 3 s.
constexpr std::chrono::seconds kWaitForGil{1};
constexpr std::size_t kChildStackBytes = std::size_t{256} << 10;

void write_all(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(fd, text.data(), text.size());
    if (written <= 0) return;
    text.remove_prefix(written);
  }
}

// faulthandler's signal handler is the only public way to walk the frames without the GIL. It
// crashes if they change meanwhile, so it runs in a child process that shares our memory.
struct UnlockedDump {
  int signal = 0;
  void (*handler)(int) = nullptr;
  int fd = -1;

  void write_to(int target) const {
    if (handler == nullptr) return;
    UnlockedDump dump{signal, handler, target};
    std::vector<std::byte> stack(kChildStackBytes);
    // Without an exit signal, the program's own handlers and waits never see the child.
    const pid_t child = ::clone(run, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK, &dump);
    if (child > 0) ::waitpid(child, nullptr, __WALL);
  }

  // The child has its own copies of the descriptors and of the signal handlers.
  static int run(void* context) {
    const auto& dump = *static_cast<UnlockedDump*>(context);
    sigset_t faults;
    ::sigemptyset(&faults);
    for (const int fault : {SIGSEGV, SIGBUS, SIGABRT}) {
      // Before Linux 5.16, a core dump would end every process that shares the memory.
      std::signal(fault, [](int) { ::_exit(1); });
      ::sigaddset(&faults, fault);
    }
    ::pthread_sigmask(SIG_UNBLOCK, &faults, nullptr);
    if (::dup2(dump.fd, STDERR_FILENO) >= 0) dump.handler(dump.signal);
    return 0;
  }
};

// A wait for the GIL cannot time out, so a separate thread does it, which may outlast the request.
class StackPrinter {
 public:
  StackPrinter(PyObject* describe, UnlockedDump dump) : describe_(share(describe)), dump_(dump) {}

  bool is_inherited() const { return pid_ != ::getpid(); }

  void print(int fd) {
    std::unique_lock lock(mutex_);
    if (is_closed_ || Py_IsInitialized() == 0) return;
    if (!is_asking_) {
      std::thread([this] { ask_python(); }).detach();
      is_asking_ = true;
    }
    if (answered_.wait_for(lock, kWaitForGil, [this] { return !is_asking_; })) {
      return write_all(fd, answer_);
    }
    write_all(fd, "A native call is holding the GIL.\n");
    dump_.write_to(fd);
  }

  void close() {
    std::unique_lock lock(mutex_);
    is_closed_ = true;
    answered_.wait(lock, [this] { return !is_asking_; });
  }

 private:
  void ask_python() {
    std::string text;
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject* bytes = PyObject_CallObject(describe_.get(), nullptr);
    try {
      if (const char* data = bytes == nullptr ? nullptr : PyBytes_AsString(bytes)) text = data;
    } catch (const std::bad_alloc&) {
      text = "out of memory";  // Short enough to need no allocation.
    }
    Py_DecRef(bytes);
    PyErr_Clear();
    PyGILState_Release(gil);

    const std::scoped_lock lock(mutex_);
    answer_ = std::move(text);
    is_asking_ = false;
    answered_.notify_all();
  }

  const pid_t pid_ = ::getpid();
  const Reference describe_;
  const UnlockedDump dump_;
  std::mutex mutex_;  // Never locked while holding the GIL.
  std::condition_variable answered_;
  bool is_asking_ = false;
  bool is_closed_ = false;
  std::string answer_;
};

// Never destroyed. A forked child abandons its parent's, whose mutex may be held for ever.
StackPrinter* printer = nullptr;

void print_stacks(int fd) {
  try {
    printer->print(fd);
  } catch (const std::exception& error) {  // No thread or memory was available.
    write_all(fd, error.what());
  }
}

}  // namespace

Reference offer_stacks(PyObject* arguments) {
  PyObject* describe = nullptr;
  UnlockedDump dump;
  if (PyArg_ParseTuple(arguments, "Oi:offer_stacks", &describe, &dump.signal) == 0) {
    throw PythonError{};
  }
  // Read the handler now, since the program may later replace it.
  struct sigaction action = {};
  if (dump.signal != 0 && ::sigaction(dump.signal, nullptr, &action) == 0) {
    dump.handler = action.sa_handler;
  }
  printer = new StackPrinter(describe, dump);
  hvd_set_stack_printer(print_stacks);
  return none();
}

Reference withdraw_stacks() {
  if (printer == nullptr || printer->is_inherited()) return none();
  without_gil([] {
    printer->close();
    return hvd_set_stack_printer(nullptr);
  });
  return none();
}

}  // namespace hvd::python
