#include "common/descriptor.h"

#include <fcntl.h>
#include <unistd.h>

#include "common/error.h"

namespace hvd {

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  if (this != &other) {
    close();
    fd_ = other.release();
  }
  return *this;
}

Descriptor Descriptor::checked(int fd, std::string_view action) {
  if (fd < 0) throw system_error(action);
  return Descriptor(fd);
}

void Descriptor::close() {
  if (fd_ >= 0) ::close(release());
}

Descriptor Descriptor::duplicate() const {
  return checked(::fcntl(fd_, F_DUPFD_CLOEXEC, 0), "duplicate a file descriptor");
}

}  // namespace hvd
