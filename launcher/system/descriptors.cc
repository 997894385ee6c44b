#include "launcher/system/descriptors.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <vector>

#include "common/environment.h"
#include "common/error.h"

namespace hvd::launcher {

Pipe Pipe::open() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw system_error("open a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

Descriptor open_null_device() {
  return Descriptor::checked(::open("/dev/null", O_RDWR | O_CLOEXEC), "open /dev/null");
}

std::string read_to_end(const Descriptor& input) {
  std::string bytes;
  std::array<char, 4096> buffer{};
  for (;;) {
    const ssize_t count = ::read(input.get(), buffer.data(), buffer.size());
    if (count > 0) {
      bytes.append(buffer.data(), static_cast<std::size_t>(count));
    } else if (count == 0 || errno != EINTR) {
      return bytes;
    }
  }
}

std::string read_file_or_nothing(const std::string& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return file ? read_to_end(file) : "";
}

int write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(fd, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(count));
    } else if (errno == EAGAIN) {  // Another process made the shared descriptor non-blocking.
      pollfd writable{.fd = fd, .events = POLLOUT};
      ::poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

void fill_standard_descriptors() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // open() takes the lowest free number, which is this one.
    if (::fcntl(fd, F_GETFD) < 0 && ::open("/dev/null", O_RDWR) < 0) {
      throw system_error("open /dev/null");
    }
  }
}

void close_inherited_descriptors() {
  // close_range needs Linux 5.9. The list is read first, because reading it takes a descriptor.
  std::vector<int> inherited;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const auto fd = parse_integer(entry.path().filename().native());
    if (fd && *fd > STDERR_FILENO) inherited.push_back(static_cast<int>(*fd));
  }
  for (const int fd : inherited) ::close(fd);
}

rlimit raise_descriptor_limit() {
  rlimit former{};
  if (::getrlimit(RLIMIT_NOFILE, &former) != 0) throw system_error("read the open file limit");
  const rlimit raised{.rlim_cur = former.rlim_max, .rlim_max = former.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &raised);  // If this fails and we run out, that error is reported.
  return former;
}

}  // namespace hvd::launcher
