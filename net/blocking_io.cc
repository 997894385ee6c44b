#include "net/blocking_io.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstring>

#include "common/error.h"

namespace hvd {
namespace {

// A message with one byte of data, since a descriptor cannot be sent alone, and room for the
// descriptor.
struct DescriptorMessage {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
};

}  // namespace

void await_socket(const Descriptor& socket, short events, const WaitLimit& wait_limit) {
  pollfd request{.fd = socket.get(), .events = events};
  do {
    const auto sleep = std::chrono::ceil<std::chrono::milliseconds>(wait_limit.next_sleep());
    if (::poll(&request, 1, static_cast<int>(sleep.count())) > 0) return;
  } while (wait_limit.has_time_left());
  throw Error(ErrorKind::kTransport, "it did not answer in time");
}

bool send_all(const Descriptor& socket, std::string_view bytes, const WaitLimit& wait_limit) {
  while (!bytes.empty()) {
    const ssize_t count =
        ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno == EAGAIN || errno == EINTR) {
      await_socket(socket, POLLOUT, wait_limit);
    } else {
      return false;
    }
  }
  return true;
}

std::string receive_some(const Descriptor& socket, std::size_t max_size,
                         const WaitLimit& wait_limit) {
  std::string bytes(max_size, '\0');
  ssize_t count = 0;
  do {
    await_socket(socket, POLLIN, wait_limit);
    count = ::recv(socket.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  } while (count < 0 && (errno == EAGAIN || errno == EINTR));
  bytes.resize(std::max<ssize_t>(count, 0));
  return bytes;
}

std::string receive_exactly(const Descriptor& socket, std::size_t size,
                            const WaitLimit& wait_limit) {
  std::string bytes;
  while (bytes.size() < size) {
    const std::string more = receive_some(socket, size - bytes.size(), wait_limit);
    if (more.empty()) break;
    bytes += more;
  }
  return bytes;
}

void send_descriptor(const Descriptor& socket, int descriptor) {
  DescriptorMessage packet;
  cmsghdr* header = CMSG_FIRSTHDR(&packet.message);
  header->cmsg_len = CMSG_LEN(sizeof(descriptor));
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &descriptor, sizeof(descriptor));
  ::sendmsg(socket.get(), &packet.message, MSG_NOSIGNAL);
}

Descriptor receive_descriptor(const Descriptor& socket, const WaitLimit& wait_limit) {
  await_socket(socket, POLLIN, wait_limit);
  DescriptorMessage packet;
  const ssize_t received = ::recvmsg(socket.get(), &packet.message, MSG_CMSG_CLOEXEC);
  // The kernel drops a descriptor for which the receiver has no room.
  if (received == 1 && (packet.message.msg_flags & MSG_CTRUNC) != 0) {
    throw system_error("receive a file descriptor", EMFILE);
  }
  const cmsghdr* header = received == 1 ? CMSG_FIRSTHDR(&packet.message) : nullptr;
  if (header == nullptr || header->cmsg_type != SCM_RIGHTS) {
    throw Error(ErrorKind::kSystem, "no file descriptor arrived");
  }
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(header), sizeof(descriptor));
  return Descriptor(descriptor);
}

}  // namespace hvd
