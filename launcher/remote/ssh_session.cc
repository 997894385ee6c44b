#include "launcher/remote/ssh_session.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <chrono>

#include "common/error.h"
#include "common/scope_exit.h"
#include "launcher/system/descriptors.h"
#include "net/openssl.h"

namespace hvd::launcher {
namespace {

// The most that libssh2 puts into one packet.
constexpr std::size_t kPacketBytes = 32700;
// The status follows the end of the output at once, unless the command only closed its output.
constexpr long kExitStatusWaitMs = 1000;
constexpr int kNoStatus = 255;

LIBSSH2_SESSION* open_session() {
  start_openssl();
  static const bool is_ready = ::libssh2_init(0) == 0;
  LIBSSH2_SESSION* session = is_ready ? libssh2_session_init() : nullptr;
  if (session == nullptr) throw Error(ErrorKind::kTransport, "libssh2 does not start");
  return session;
}

}  // namespace

SshSession::SshSession(Descriptor socket, Deadline deadline)
    : socket_(std::move(socket)),
      deadline_(deadline),
      session_(open_session(), ::libssh2_session_free) {}

SshSession::~SshSession() {
  ::libssh2_session_set_blocking(session_.get(), 0);
  libssh2_session_disconnect(session_.get(), "done");
  // With the socket shut, freeing the session cannot wait for the host.
  ::shutdown(socket_.get(), SHUT_RDWR);
}

bool SshSession::can_use_rsa() { return ::libssh2_version(0x010b00) != nullptr; }

void SshSession::restrict_host_keys(const std::string& algorithms) {
  if (::libssh2_session_method_pref(session_.get(), LIBSSH2_METHOD_HOSTKEY, algorithms.c_str()) !=
      0) {
    fail("use a type of key that the host is known by");
  }
}

std::string SshSession::shake_hands() {
  limit_to_deadline();
  if (::libssh2_session_handshake(session_.get(), socket_.get()) != 0) fail("agree with the host");
  std::size_t size = 0;
  const char* key = ::libssh2_session_hostkey(session_.get(), &size, nullptr);
  if (key == nullptr) fail("read the host's key");
  return {key, size};
}

bool SshSession::offer_agent_keys(const std::string& user, const std::string& agent_socket) {
  LIBSSH2_AGENT* agent = ::libssh2_agent_init(session_.get());
  if (agent == nullptr) return false;
  const ScopeExit release([agent] { ::libssh2_agent_free(agent); });
  ::libssh2_agent_set_identity_path(agent, agent_socket.c_str());
  if (::libssh2_agent_connect(agent) != 0 || ::libssh2_agent_list_identities(agent) != 0) {
    return false;
  }
  for (libssh2_agent_publickey* key = nullptr;
       ::libssh2_agent_get_identity(agent, &key, key) == 0;) {
    limit_to_deadline();
    if (::libssh2_agent_userauth(agent, user.c_str(), key) == 0) return true;
  }
  return false;
}

bool SshSession::offer_key_file(const std::string& user, const std::string& path) {
  limit_to_deadline();
  return ::libssh2_userauth_publickey_fromfile_ex(session_.get(), user.c_str(), user.size(),
                                                  nullptr, path.c_str(), /*passphrase=*/"") == 0;
}

void SshSession::execute(const std::string& command) {
  limit_to_deadline();
  channel_ = libssh2_channel_open_session(session_.get());
  if (channel_ == nullptr) fail("open a channel");
  if (libssh2_channel_exec(channel_, command.c_str()) != 0) fail("run a command");
}

ExitStatus SshSession::relay(const Descriptor& stream, const Descriptor& errors) {
  ::libssh2_session_set_blocking(session_.get(), 0);
  std::string input;
  for (;;) {
    if (input.empty()) {
      input.resize(kPacketBytes);
      const ssize_t count = ::recv(stream.get(), input.data(), input.size(), MSG_DONTWAIT);
      if (count == 0 || (count < 0 && errno != EAGAIN)) return {};
      input.resize(std::max<ssize_t>(count, 0));
    }
    if (!input.empty()) {
      input.erase(0, without_half_packets([&] {
                    return libssh2_channel_write(channel_, input.data(), input.size());
                  }));
    }
    pass_on(SSH_EXTENDED_DATA_STDERR, errors);
    if (!pass_on(0, stream)) return {};
    if (::libssh2_channel_eof(channel_) == 1) return await_exit();
    if (has_work(!input.empty())) continue;

    const short wanted = input.empty() ? POLLIN : 0;
    std::array<pollfd, 2> watched{{{socket_.get(), POLLIN}, {stream.get(), wanted}}};
    ::poll(watched.data(), watched.size(), -1);
    if (!input.empty() && watched[1].revents != 0) return {};
  }
}

void SshSession::limit_to_deadline() {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_.remaining()).count();
  // 0 would mean no timeout.
  ::libssh2_session_set_timeout(session_.get(), std::max<long>(left, 1));
}

void SshSession::fail(std::string_view action) const {
  char* reason = nullptr;
  ::libssh2_session_last_error(session_.get(), &reason, nullptr, 0);
  throw Error(ErrorKind::kTransport, fmt::format("libssh2 cannot {} ({})", action, reason));
}

// Returns the number of bytes that `call` transferred. Even a read may send a packet, and after a
// partly sent packet libssh2 accepts only the same call again.
ssize_t SshSession::without_half_packets(const std::function<ssize_t()>& call) {
  for (;;) {
    const ssize_t count = call();
    if (count >= 0) return count;
    if (count != LIBSSH2_ERROR_EAGAIN) fail("keep the connection");
    const int directions = ::libssh2_session_block_directions(session_.get());
    if ((directions & LIBSSH2_SESSION_BLOCK_OUTBOUND) == 0) return 0;
    pollfd writable{.fd = socket_.get(), .events = POLLOUT};
    ::poll(&writable, 1, -1);
  }
}

// Returns false if the target is closed. A blocking write is safe, since the launcher always reads.
bool SshSession::pass_on(int stream_id, const Descriptor& target) {
  std::array<char, kPacketBytes> bytes;
  const ssize_t count = without_half_packets(
      [&] { return ::libssh2_channel_read_ex(channel_, stream_id, bytes.data(), bytes.size()); });
  return write_all(target.get(), {bytes.data(), static_cast<std::size_t>(count)}) == 0;
}

// Any libssh2 call may buffer packets that are meant for another call, and poll() does not see
// those.
bool SshSession::has_work(bool has_input) const {
  unsigned long unread = 0;
  ::libssh2_channel_window_read_ex(channel_, &unread, nullptr);
  return unread > 0 || (has_input && libssh2_channel_window_write(channel_) > 0);
}

ExitStatus SshSession::await_exit() {
  ::libssh2_session_set_blocking(session_.get(), 1);
  ::libssh2_session_set_timeout(session_.get(), kExitStatusWaitMs);
  if (::libssh2_channel_wait_closed(channel_) != 0) return {.code = kNoStatus};
  // After a signal, the status reads 0.
  char* name = nullptr;
  ::libssh2_channel_get_exit_signal(channel_, &name, nullptr, nullptr, nullptr, nullptr, nullptr);
  if (name == nullptr) return {.code = ::libssh2_channel_get_exit_status(channel_)};
  const int signal = signal_named(name);
  ::libssh2_free(session_.get(), name);
  return signal != 0 ? ExitStatus{.signal = signal} : ExitStatus{.code = kNoStatus};
}

}  // namespace hvd::launcher
