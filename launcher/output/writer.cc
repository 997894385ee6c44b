#include "launcher/output/writer.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <mutex>
#include <string>
#include <utility>

#include "common/thread.h"

namespace hvd::launcher {
namespace {

// Returns an errno, or 0.
int write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(fd, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(count));
    } else if (errno == EAGAIN) {  // Whoever shares the descriptor made it non-blocking.
      pollfd writable{.fd = fd, .events = POLLOUT};
      ::poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

}  // namespace

class Writer::Queue {
 public:
  void push(std::string_view bytes) {
    const std::scoped_lock lock(mutex_);
    bytes_ += bytes;
    changed_.notify_one();
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_one();
  }

  // Waits for bytes, and returns none once closed.
  std::string take_all() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return is_closed_ || !bytes_.empty(); });
    return is_closed_ ? std::string() : std::exchange(bytes_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string bytes_;
  bool is_closed_ = false;
};

Writer::Writer(EventLoop& loop, int fd, ProgressHandler on_progress)
    : queue_(std::make_shared<Queue>()), on_progress_(std::move(on_progress)) {
  // The thread may outlive this object, so only the tasks that it posts touch it.
  thread_ = start_thread("hvd-output", [this, fd, queue = queue_, post = loop.poster()] {
    for (std::string bytes = queue->take_all(); !bytes.empty(); bytes = queue->take_all()) {
      post([this, count = bytes.size(), error = write_all(fd, bytes)] {
        backlog_ -= count;
        on_progress_(error);
      });
    }
  });
}

Writer::~Writer() {
  queue_->close();
  if (backlog_ == 0) {
    thread_.join();
  } else {
    thread_.detach();  // Nothing interrupts a blocked write but the end of the process.
  }
}

void Writer::write(std::string_view bytes) {
  if (bytes.empty()) return;
  backlog_ += bytes.size();
  queue_->push(bytes);
}

}  // namespace hvd::launcher
