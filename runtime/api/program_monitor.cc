#include "runtime/api/program_monitor.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>

#include "common/descriptor.h"

namespace hvd {
namespace {

// A resting process uses less than this share of a core, apart from bursts of this many seconds,
// which loggers and progress bars have. A MiB that it reads or writes counts as a second.
constexpr double kRestingLoad = 0.05;
constexpr double kRestingBurst = 0.25;
constexpr double kBytesPerSecondOfWork = 1 << 20;

pid_t own_thread_id() { return static_cast<pid_t>(::syscall(SYS_gettid)); }

// Empty if it cannot be read.
std::string read_proc_file(const std::string& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text(2048, '\0');
  text.resize(std::max<ssize_t>(::read(file.get(), text.data(), text.size()), 0));
  return text;
}

double number_after(const std::string& text, std::string_view label) {
  const std::size_t found = text.find(label);
  return found == std::string::npos ? 0 : std::strtod(&text[found + label.size()], nullptr);
}

double work_of(clockid_t clock, const std::string& io_file) {
  timespec time{};
  ::clock_gettime(clock, &time);
  const std::string io = read_proc_file(io_file);
  const double bytes = number_after(io, "rchar:") + number_after(io, "wchar:");
  return static_cast<double>(time.tv_sec) + (static_cast<double>(time.tv_nsec) / 1e9) +
         (bytes / kBytesPerSecondOfWork);
}

// The work of the live descendants of the process whose folder in /proc this is. A thread that
// waits for a pool of processes, or for a program's output, looks like one that waits for nothing.
double work_of_descendants(const std::string& process) {
  double work = 0;
  std::error_code error;
  for (std::filesystem::directory_iterator task(process + "/task", error), end;
       !error && task != end; task.increment(error)) {
    std::istringstream children(read_proc_file(task->path() / "children"));
    for (pid_t child = 0; children >> child;) {
      const std::string folder = "/proc/" + std::to_string(child);
      if (clockid_t clock{}; ::clock_getcpuclockid(child, &clock) == 0) {
        work += work_of(clock, folder + "/io") + work_of_descendants(folder);
      }
    }
  }
  return work;
}

// The system call that a thread is blocked in.
struct BlockedCall {
  static BlockedCall of(const std::string& task) {
    const std::string text = read_proc_file(task + "/syscall");
    BlockedCall call;
    char* rest = nullptr;
    const std::int64_t number = std::strtoll(text.c_str(), &rest, 10);
    if (rest == text.c_str()) return call;  // It reads "running", or the kernel does not tell.
    call.number = number;
    for (std::uint64_t& argument : call.arguments) argument = std::strtoull(rest, &rest, 16);
    return call;
  }

  // Only another thread of the process can end such a wait.
  bool waits_for_a_thread() const {
    const std::uint64_t command = arguments[1] & FUTEX_CMD_MASK;
    return number == SYS_futex && (command == FUTEX_WAIT || command == FUTEX_WAIT_BITSET) &&
           arguments[3] == 0;
  }
  bool reads_standard_input() const { return number == SYS_read && arguments[0] == STDIN_FILENO; }

  std::int64_t number = -1;
  std::array<std::uint64_t, 4> arguments{};
};

}  // namespace

std::atomic<std::uint64_t>& ProgramMonitor::note_caller() {
  // A forked child has a new monitor.
  thread_local std::pair<const ProgramMonitor*, Caller*> known;
  if (known.first == this) return known.second->waits;

  const std::scoped_lock lock(mutex_);
  if (callers_.size() > 2 * callers_after_pruning_) {
    std::erase_if(callers_, [](const auto& each) {
      return ::syscall(SYS_tgkill, ::getpid(), each.first, 0) != 0 && errno == ESRCH;
    });
    callers_after_pruning_ = callers_.size();
  }
  known = {this, &callers_[own_thread_id()]};
  return known.second->waits;
}

void ProgramMonitor::note_step(std::uint64_t optimizer) {
  constexpr std::size_t kMaxOptimizers = 64;
  const std::scoped_lock lock(steps_mutex_);
  if (stepped_.empty() || stepped_.size() == kMaxOptimizers ||
      std::ranges::count(stepped_, optimizer) > 0) {
    ++steps_;
    stepped_.clear();
  }
  stepped_.push_back(optimizer);
}

void ProgramMonitor::sample(Usage& usage, bool is_at_standstill) {
  {
    const std::scoped_lock lock(steps_mutex_);
    usage.steps = std::exchange(steps_, 0);
  }
  const std::scoped_lock lock(mutex_);
  if (!is_at_standstill) {
    last_work_.reset();
    excess_work_ = 0;
    return;
  }
  const bool is_resting = is_process_resting();
  const bool is_traced = number_after(read_proc_file("/proc/self/status"), "TracerPid:") != 0;
  usage.is_idle = is_resting && !is_traced && are_threads_blocked();
}

// The work of the calling thread, which sends the heartbeats, does not count.
bool ProgramMonitor::is_process_resting() {
  const double own = work_of(CLOCK_PROCESS_CPUTIME_ID, "/proc/self/io") -
                     work_of(CLOCK_THREAD_CPUTIME_ID, "/proc/thread-self/io");
  const Work now{Clock::now(), own + work_of_descendants("/proc/self")};
  const std::optional<Work> before = std::exchange(last_work_, now);
  if (!before) return false;
  const double allowed =
      kRestingLoad * std::chrono::duration<double>(now.time - before->time).count();
  excess_work_ =
      std::clamp(excess_work_ + now.seconds - before->seconds - allowed, 0.0, 2 * kRestingBurst);
  return excess_work_ < kRestingBurst;
}

// A thread that has started operations before may start the missing one once it has slept, or read
// its data. Any thread that reads standard input may be at a debugger's prompt.
bool ProgramMonitor::are_threads_blocked() {
  bool are_blocked = true;
  bool has_found_itself = false;  // Otherwise /proc belongs to another PID namespace.
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end;
       !error && task != end; task.increment(error)) {
    const auto id = static_cast<pid_t>(std::strtol(task->path().filename().c_str(), nullptr, 10));
    has_found_itself |= id == own_thread_id();
    const auto caller = callers_.find(id);
    if (caller == callers_.end()) {
      are_blocked &= !BlockedCall::of(task->path()).reads_standard_input();
      continue;
    }
    // Python waits in short turns, so that it can handle signals in between.
    const std::uint64_t waits = caller->second.waits.load(std::memory_order_relaxed);
    const bool has_waited = std::exchange(caller->second.sampled_waits, waits) != waits;
    are_blocked &=
        has_waited || waits % 2 == 1 || BlockedCall::of(task->path()).waits_for_a_thread();
  }
  return are_blocked && has_found_itself && !error;
}

}  // namespace hvd
