#include "launcher/job/shell_output.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <utility>

#include "launcher/agent/protocol.h"

namespace hvd::launcher {
namespace {

// Enough for ssh's longest error, which is about a changed host key.
constexpr std::size_t kKeptBytes = 1024;

void keep_end_of(std::string& text) {
  if (text.size() > kKeptBytes) text.erase(0, text.size() - kKeptBytes);
}

}  // namespace

ShellOutput::ShellOutput(EventLoop& loop, Descriptor stream, Handlers handlers)
    : stream_(loop, std::move(stream)), handlers_(std::move(handlers)) {
  stream_.when_readable([this] { on_readable(); });
}

std::string ShellOutput::last_words() {
  read_some();
  return lines_ + unfinished_line_;
}

Descriptor ShellOutput::duplicate_stream() const {
  return Descriptor::checked(::fcntl(stream_.fd(), F_DUPFD_CLOEXEC, 0), "connect to an agent");
}

void ShellOutput::on_readable() {
  const std::optional<Hello> hello = read_some();
  if (!has_ended_) stream_.when_readable([this] { on_readable(); });
  const Handlers handlers = handlers_;
  if (hello && handlers.on_hello) {
    handlers.on_hello(*hello);
  } else if (has_ended_ && handlers.on_end) {
    handlers.on_end();
  }
}

std::optional<Hello> ShellOutput::read_some() {
  std::array<char, kChunkBytes> bytes;
  const ssize_t count = ::read(stream_.fd(), bytes.data(), bytes.size());
  if (count == 0 || (count < 0 && errno != EAGAIN)) has_ended_ = true;
  std::optional<Hello> hello;
  for (const char byte : std::string_view(bytes.data(), count > 0 ? count : 0)) {
    unfinished_line_ += byte;
    if (byte != '\n') continue;
    const std::string line = std::exchange(unfinished_line_, {});
    if (auto found = parse_hello(line)) {
      hello = std::move(found);
    } else {
      lines_ += line;
    }
  }
  keep_end_of(lines_);
  keep_end_of(unfinished_line_);
  return hello;
}

}  // namespace hvd::launcher
