#include "backends/shm/bell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace hvd {

// std::atomic::wait will not do: it uses private futexes, which do not cross processes.

void Bell::wake_all() {
  ++rings_;
  ::syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Bell::sleep(std::uint32_t seen, Deadline deadline) {
  const std::chrono::nanoseconds left = deadline.remaining();
  const timespec timeout{.tv_sec = left.count() / std::nano::den,
                         .tv_nsec = left.count() % std::nano::den};
  ::syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, deadline.is_never() ? nullptr : &timeout, nullptr,
            0);
}

}  // namespace hvd
