#include "launcher/job/input_reader.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "common/thread.h"
#include "launcher/agent/protocol.h"

namespace hvd::launcher {
namespace {

// We poll, since no event tells a background job that the shell has moved it to the foreground.
constexpr std::chrono::milliseconds kForegroundRetry{200};

bool reads_controlling_terminal() { return ::tcgetpgrp(STDIN_FILENO) >= 0; }

// This thread blocks SIGTTIN, so reading a terminal from the background fails with EIO instead of
// stopping the launcher. What was typed there stays for the shell.
std::string read_chunk() {
  std::string bytes(kChunkBytes, '\0');
  for (;;) {
    const ssize_t count = ::read(STDIN_FILENO, bytes.data(), bytes.size());
    if (count >= 0) return bytes.substr(0, static_cast<std::size_t>(count));
    const int error = errno;
    if (error == EIO && reads_controlling_terminal()) {
      std::this_thread::sleep_for(kForegroundRetry);
    } else if (error != EAGAIN && error != EINTR) {
      return {};  // For example under nohup, which leaves an unreadable stdin.
    }
    pollfd readable{.fd = STDIN_FILENO, .events = POLLIN};
    ::poll(&readable, 1, -1);
  }
}

}  // namespace

class InputReader::Demand {
 public:
  void raise() {
    const std::scoped_lock lock(mutex_);
    is_raised_ = true;
    raised_.notify_one();
  }

  void await() {
    std::unique_lock lock(mutex_);
    raised_.wait(lock, [this] { return is_raised_; });
    is_raised_ = false;
  }

 private:
  std::mutex mutex_;
  std::condition_variable raised_;
  bool is_raised_ = false;
};

InputReader::InputReader(EventLoop& loop, std::function<void(const std::string&)> on_chunk)
    : demand_(std::make_shared<Demand>()) {
  auto read_on_demand = [demand = demand_, post = loop.poster(), deliver = std::move(on_chunk)] {
    for (;;) {
      const std::string bytes = read_chunk();
      post([deliver, bytes] { deliver(bytes); });
      if (bytes.empty()) return;
      demand->await();
    }
  };
  start_thread("hvd-input", std::move(read_on_demand)).detach();
}

void InputReader::read_more() { demand_->raise(); }

}  // namespace hvd::launcher
