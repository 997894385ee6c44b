#include "launcher/output/writer.h"

#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "common/thread.h"
#include "launcher/system/descriptors.h"

namespace hvd::launcher {

class Writer::Queue {
 public:
  using Batch = std::map<int, std::string>;  // By channel.

  void push(int channel, std::string_view bytes) {
    const std::scoped_lock lock(mutex_);
    bytes_[channel] += bytes;
    changed_.notify_one();
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_one();
  }

  // Waits for bytes. Returns an empty batch once the queue is closed.
  Batch take_all() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return is_closed_ || !bytes_.empty(); });
    return is_closed_ ? Batch() : std::exchange(bytes_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Batch bytes_;
  bool is_closed_ = false;
};

Writer::Writer(EventLoop& loop, int fd, ProgressHandler on_progress)
    : Writer(
          loop, [fd](int /*channel*/, std::string_view bytes) { return write_all(fd, bytes); },
          [report = std::move(on_progress)](int /*channel*/, int error) { report(error); }) {}

Writer::Writer(EventLoop& loop, Output output, ChannelHandler on_progress)
    : queue_(std::make_shared<Queue>()), on_progress_(std::move(on_progress)) {
  // The thread may outlive this object, so it touches the object only through posted tasks.
  auto work = [this, output = std::move(output), queue = queue_, post = loop.poster()] {
    for (auto batch = queue->take_all(); !batch.empty(); batch = queue->take_all()) {
      for (const auto& entry : batch) {
        const int error = output(entry.first, entry.second);
        post([this, channel = entry.first, count = entry.second.size(), error] {
          backlog_ -= count;
          on_progress_(channel, error);
        });
      }
    }
  };
  thread_ = start_thread("hvd-output", std::move(work));
}

Writer::~Writer() {
  queue_->close();
  if (backlog_ == 0) {
    thread_.join();
  } else {
    thread_.detach();  // A blocked write cannot be interrupted, so it ends with the process.
  }
}

void Writer::write(std::string_view bytes, int channel) {
  if (bytes.empty()) return;
  backlog_ += bytes.size();
  queue_->push(channel, bytes);
}

}  // namespace hvd::launcher
