#include "bootstrap.h"

#include <ifaddrs.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <memory>

#include "world.h"

namespace simgpu {
namespace {

constexpr std::uint64_t kMagic = 0x5349'4d47'5055'4944;
constexpr int kNever = -1;  // For `cancel`.

struct Id {
  std::uint64_t magic;
  sockaddr_in root;
};

struct Member {
  int rank;
  int size;
  int device;
  std::size_t host;
  sockaddr_in address;
};

Id decode(const nccl::UniqueId& id) {
  Id decoded{};
  std::memcpy(&decoded, id.bytes.data(), sizeof decoded);
  return decoded;
}

// The variable lists interface prefixes, or exact names after "=". If it is unset or only excludes
// interfaces ("^"), loopback is used.
in_addr choose_address() {
  std::string names = variable("SIMULATED_GPU_IFNAME");
  if (names.empty()) names = variable("NCCL_SOCKET_IFNAME");
  if (names.empty() || names.starts_with('^')) return {htonl(INADDR_LOOPBACK)};
  const bool is_exact = names.starts_with('=');
  ifaddrs* first = nullptr;
  require(getifaddrs(&first) == 0, "cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::istringstream list(names.substr(is_exact ? 1 : 0));
  for (std::string name; std::getline(list, name, ',');) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
      const std::string_view found = entry->ifa_name;
      if (is_exact ? found == name : found.starts_with(name)) {
        return reinterpret_cast<const sockaddr_in*>(entry->ifa_addr)->sin_addr;
      }
    }
  }
  throw Refusal{text("no interface with an IPv4 address matches '", names, "'"), kInvalidValue};
}

Descriptor open_socket() {
  Descriptor made(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  require(made.get() >= 0, "cannot open a socket: error ", errno);
  const int on = 1;  // Accepted sockets inherit it.
  setsockopt(made.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return made;
}

Descriptor listen_anywhere(sockaddr_in& address) {
  Descriptor listener = open_socket();
  address = {.sin_family = AF_INET, .sin_addr = choose_address()};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const bool is_listening = bind(listener.get(), generic, length) == 0 &&
                            listen(listener.get(), SOMAXCONN) == 0 &&
                            getsockname(listener.get(), generic, &length) == 0;
  require(is_listening, "cannot listen: error ", errno);
  return listener;
}

// The wait also ends when one of `alarms` becomes readable.
void await(const Descriptor& socket, short events, const std::vector<int>& alarms) {
  std::vector<pollfd> watched{{socket.get(), events, 0}};
  for (const int alarm : alarms) watched.push_back({alarm, POLLIN, 0});
  while (poll(watched.data(), watched.size(), -1) <= 0) continue;
  if (watched[0].revents == 0) throw Disconnected{};
}

Descriptor accept_from(const Descriptor& listener, const std::vector<int>& alarms) {
  await(listener, POLLIN, alarms);
  Descriptor peer(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (peer.get() < 0) throw Disconnected{};
  return peer;
}

// A Member is far smaller than a socket's buffer.
void send_member(const Descriptor& socket, const Member& member, int cancel) {
  await(socket, POLLOUT, {cancel});
  if (send(socket.get(), &member, sizeof member, MSG_NOSIGNAL) != sizeof member) {
    throw Disconnected{};
  }
}

Member receive_member(const Descriptor& socket, int cancel) {
  Member member{};
  for (std::size_t done = 0; done < sizeof member;) {
    await(socket, POLLIN, {cancel});
    const ssize_t count =
        recv(socket.get(), reinterpret_cast<char*>(&member) + done, sizeof member - done, 0);
    if (count <= 0) throw Disconnected{};
    done += count;
  }
  return member;
}

Descriptor introduce(const Member& self, const sockaddr_in& to, int cancel) {
  Descriptor peer = open_socket();
  if (connect(peer.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to) != 0 &&
      errno != EINPROGRESS) {
    throw Disconnected{};
  }
  send_member(peer, self, cancel);
  return peer;
}

void serve_as_root(const Descriptor& listener) try {
  std::vector<Descriptor> sockets;
  std::vector<int> leavers;
  std::vector<Member> members;
  do {
    sockets.push_back(accept_from(listener, leavers));
    leavers.push_back(sockets.back().get());
    members.push_back(receive_member(sockets.back(), kNever));
  } while (std::ssize(members) < members[0].size && members.back().size == members[0].size);
  // Send the last member first, so that every rank notices if its communicator size differs.
  std::swap(members.front(), members.back());
  for (const Descriptor& socket : sockets) {
    for (const Member& member : members) send_member(socket, member, kNever);
  }
} catch (const Disconnected&) {
  // A rank has left, so the communicator can never be complete.
}

std::size_t identify_host() {
  std::string name = variable("NCCL_HOSTID");
  if (name.empty()) {
    std::array<char, 256> buffer{};
    gethostname(buffer.data(), buffer.size() - 1);
    name = buffer.data();
  }
  return std::hash<std::string>()(name);
}

}  // namespace

nccl::UniqueId create_unique_id() {
  Id id{.magic = kMagic};
  auto listener = std::make_shared<Descriptor>(listen_anywhere(id.root));
  start_thread([listener] { serve_as_root(*listener); }).detach();
  nccl::UniqueId encoded;
  std::memcpy(encoded.bytes.data(), &id, sizeof id);
  return encoded;
}

bool is_unique_id(const nccl::UniqueId& id) { return decode(id).magic == kMagic; }

std::vector<Descriptor> connect_ranks(const nccl::UniqueId& id, int rank, int size, int device,
                                      int cancel) {
  Member self{rank, size, device, identify_host()};
  const Descriptor listener = listen_anywhere(self.address);
  const Descriptor root = introduce(self, decode(id).root, cancel);
  std::map<int, Member> members;
  while (std::ssize(members) < size) {
    const Member member = receive_member(root, cancel);
    require(member.size == size, "rank ", rank, " counts ", size, " ranks, but rank ", member.rank,
            " counts ", member.size);
    require(!members.contains(member.rank), "two ranks claim to be rank ", member.rank);
    for (const auto& [other_rank, other] : members) {
      require(other.host != member.host || other.device != member.device,
              "duplicate GPU detected: ranks ", other_rank, " and ", member.rank,
              " are both on device ", member.device);
    }
    members[member.rank] = member;
  }

  std::vector<Descriptor> sockets(size);
  for (int peer = 0; peer < rank; ++peer) {
    sockets[peer] = introduce(self, members[peer].address, cancel);
  }
  for (int later = rank + 1; later < size; ++later) {
    Descriptor socket = accept_from(listener, {cancel});
    const int peer = receive_member(socket, cancel).rank;
    sockets.at(peer) = std::move(socket);
  }
  return sockets;
}

}  // namespace simgpu
