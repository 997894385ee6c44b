#include "backends/shm/handover.h"

#include <poll.h>
#include <sys/socket.h>

#include <utility>

#include <array>
#include <asio/io_context.hpp>
#include <cstring>

#include "common/error.h"
#include "common/thread.h"
#include "rendezvous/dial.h"
#include "rendezvous/endpoint.h"

namespace hvd {
namespace {

// A message with one byte of data, since a descriptor cannot be sent alone, and room for the
// descriptor.
struct Parcel {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
};

// If this fails, the receiver finds the socket closed and reports that.
void send_file(const Descriptor& socket, int file) {
  Parcel parcel;
  cmsghdr* header = CMSG_FIRSTHDR(&parcel.message);
  header->cmsg_len = CMSG_LEN(sizeof(file));
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &file, sizeof(file));
  ::sendmsg(socket.get(), &parcel.message, MSG_NOSIGNAL);
}

}  // namespace

Handover::Handover(Descriptor file, const Secret& secret, const Log& log)
    : file_(std::move(file)),
      socket_name_("hvd-" + random_text(32)),
      loop_(std::make_unique<asio::io_context>(1)),
      gate_(*loop_, Endpoint::abstract(socket_name_).listen(), secret, log,
            [this](const Descriptor& socket) { send_file(socket, file_.get()); }),
      thread_(start_thread("hvd-handover", [this] { loop_->run(); })) {}

Handover::~Handover() {
  loop_->stop();
  thread_.join();
}

Descriptor fetch_file(const std::string& socket_name, const Secret& secret,
                      const Patience& patience) {
  const Descriptor socket = dial(Endpoint::abstract(socket_name), secret, patience);
  await_socket(socket, POLLIN, patience);
  Parcel parcel;
  const ssize_t received = ::recvmsg(socket.get(), &parcel.message, MSG_CMSG_CLOEXEC);
  const cmsghdr* header = received == 1 ? CMSG_FIRSTHDR(&parcel.message) : nullptr;
  if (header == nullptr || header->cmsg_type != SCM_RIGHTS) {
    throw Error(ErrorKind::kSystem, "no file descriptor arrived");
  }
  int file = -1;
  std::memcpy(&file, CMSG_DATA(header), sizeof(file));
  return Descriptor(file);
}

}  // namespace hvd
