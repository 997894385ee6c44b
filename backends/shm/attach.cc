#include "backends/shm/attach.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <utility>

#include "common/cores.h"
#include "common/error.h"
#include "net/blocking_io.h"
#include "net/dial.h"
#include "net/endpoint.h"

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

// If this fails, the receiver finds the socket closed and reports that.
void send_file(const Descriptor& socket, int file) {
  DescriptorMessage packet;
  cmsghdr* header = CMSG_FIRSTHDR(&packet.message);
  header->cmsg_len = CMSG_LEN(sizeof(file));
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &file, sizeof(file));
  ::sendmsg(socket.get(), &packet.message, MSG_NOSIGNAL);
}

}  // namespace

FileServer::FileServer(Descriptor file, const Secret& secret, const Log& log)
    : file_(std::move(file)),
      socket_name_("hvd-" + random_text(32)),
      listener_("hvd-shm-listen", Endpoint::abstract(socket_name_), secret, log,
                [this](const Descriptor& socket) { send_file(socket, file_.get()); }) {}

Descriptor fetch_file(const std::string& socket_name, const Secret& secret,
                      const WaitLimit& wait_limit) {
  const Descriptor socket = dial(Endpoint::abstract(socket_name), secret, wait_limit);
  await_socket(socket, POLLIN, wait_limit);
  DescriptorMessage packet;
  const ssize_t received = ::recvmsg(socket.get(), &packet.message, MSG_CMSG_CLOEXEC);
  const cmsghdr* header = received == 1 ? CMSG_FIRSTHDR(&packet.message) : nullptr;
  if (header == nullptr || header->cmsg_type != SCM_RIGHTS) {
    throw Error(ErrorKind::kSystem, "no file descriptor arrived");
  }
  int file = -1;
  std::memcpy(&file, CMSG_DATA(header), sizeof(file));
  return Descriptor(file);
}

ShmAttempt attach_shared_memory(const Group& group, Segment::Shape shape,
                                const InterruptCheck& check) {
  Session& session = *group.session;
  const std::string socket_key = group.name + "/shm/socket";
  std::shared_ptr<const Segment> segment;
  std::optional<FileServer> file_server;
  std::string objection;
  try {
    if (group.rank == 0) {
      Descriptor file = Segment::create_file(shape);
      segment = std::make_shared<Segment>(file, shape);
      file_server.emplace(std::move(file), session.secret(), group.log);
    } else if (const std::string name = session.get(socket_key, check); !name.empty()) {
      const WaitLimit wait_limit{Deadline::after(group.silence_limit), check};
      segment = std::make_shared<Segment>(fetch_file(name, session.secret(), wait_limit), shape);
    }
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInterrupted || error.kind() == ErrorKind::kJobFailed) throw;
    objection = fmt::format("{} has no access to this host's segment: {}",
                            group.describe(group.rank), error.what());
  }
  if (group.rank == 0) session.put(socket_key, file_server ? file_server->socket_name() : "");
  if (segment) segment->add_cpus(allowed_cpus());

  std::string refusal = session.vote(group.name + "/shm/attached", group.size(), objection, check);
  if (!refusal.empty()) return {.refusal = std::move(refusal)};
  // Count the CPUs of all members, since ranks that are bound to different cores each see only
  // their own.
  const int cpus = segment->count_cpus();
  int cores = std::min(cpus, cgroup_core_quota().value_or(cpus));
  if (std::cmp_equal(allowed_cpus().size(), cpus)) {
    // Unbound ranks share those CPUs with the host's ranks that are not in this group.
    const std::vector<int>& hosts = session.welcome().host_of_rank;
    const auto neighbours = std::ranges::count(hosts, hosts[group.members.front()]);
    cores = cores * group.size() / static_cast<int>(neighbours);
  }
  return {.backend = std::make_unique<ShmBackend>(segment, group.rank, cores)};
}

}  // namespace hvd
