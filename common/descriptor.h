// Ownership of a file descriptor.
#pragma once

#include <string_view>
#include <utility>

namespace hvd {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor() { close(); }

  // Takes the result of a system call, and throws "cannot <action>" if it failed.
  static Descriptor checked(int fd, std::string_view action);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release() { return std::exchange(fd_, -1); }
  void close();

  // A second, close-on-exec descriptor for the same open file.
  Descriptor duplicate() const;

 private:
  int fd_ = -1;
};

}  // namespace hvd
