// A C++ wrapper for one libssh2 connection: the handshake, authentication, and one command.
#pragma once

#include <libssh2.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "common/deadline.h"
#include "common/descriptor.h"
#include "launcher/system/process.h"

namespace hvd::launcher {

// Every method blocks, so a session has a thread to itself. Failures throw an Error of kind
// kTransport.
class SshSession {
 public:
  // The deadline applies to all methods except relay().
  SshSession(Descriptor socket, Deadline deadline);
  SshSession(const SshSession&) = delete;
  SshSession& operator=(const SshSession&) = delete;
  ~SshSession();

  // Before 1.11, libssh2 signs with RSA keys only by SHA-1, which servers refuse.
  static bool can_use_rsa();

  // Allows only those of the comma-separated `algorithms` that libssh2 has.
  void restrict_host_keys(const std::string& algorithms);
  // Returns the host's key.
  std::string shake_hands();

  // Both return whether the host accepted a key.
  bool offer_agent_keys(const std::string& user, const std::string& agent_socket);
  bool offer_key_file(const std::string& user, const std::string& path);

  void execute(const std::string& command);
  // Connects the command's stdin and stdout to the socket `stream`, and its stderr to `errors`,
  // until either side closes.
  ExitStatus relay(const Descriptor& stream, const Descriptor& errors);

 private:
  void limit_to_deadline();
  [[noreturn]] void fail(std::string_view action) const;
  ssize_t without_half_packets(const std::function<ssize_t()>& call);
  bool pass_on(int stream_id, const Descriptor& target);
  bool has_work(bool has_input) const;
  ExitStatus await_exit();

  Descriptor socket_;
  Deadline deadline_;
  std::unique_ptr<LIBSSH2_SESSION, int (*)(LIBSSH2_SESSION*)> session_;
  LIBSSH2_CHANNEL* channel_ = nullptr;  // The session frees it.
};

}  // namespace hvd::launcher
