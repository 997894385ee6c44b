#include "runtime/timeline/trace_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "common/error.h"

namespace hvd {
namespace {

constexpr std::string_view kClosing = "\n]\n";

}  // namespace

// Without O_NONBLOCK, a named pipe would block the rank.
TraceFile::TraceFile(std::string path)
    : path_(std::move(path)),
      file_(Descriptor::checked(
          ::open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666),
          "write the timeline to " + path_)) {
  flush();
}

void TraceFile::add(std::string_view element) {
  unwritten_.append(std::exchange(is_empty_, false) ? "\n" : ",\n").append(element);
}

// One write replaces the closing bracket by the new elements and a new bracket.
void TraceFile::flush() {
  if (unwritten_.empty()) return;
  const off_t added = std::ssize(unwritten_);
  unwritten_.append(kClosing);
  errno = ENOSPC;  // A short write sets no errno.
  if (::pwrite(file_.get(), unwritten_.data(), unwritten_.size(), end_) != std::ssize(unwritten_)) {
    const int code = errno;
    if (end_ > 0 && ::ftruncate(file_.get(), end_ + std::ssize(kClosing)) == 0) {
      [[maybe_unused]] const ssize_t count =
          ::pwrite(file_.get(), kClosing.data(), kClosing.size(), end_);
    }
    throw system_error("write the timeline to " + path_, code);
  }
  end_ += added;
  unwritten_.clear();
}

}  // namespace hvd
