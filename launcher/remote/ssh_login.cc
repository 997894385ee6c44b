#include "launcher/remote/ssh_login.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>

#include "common/error.h"
#include "launcher/remote/known_hosts.h"
#include "launcher/remote/ssh_session.h"
#include "launcher/system/account.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/text.h"
#include "net/dial.h"

namespace hvd::launcher {
namespace {

constexpr std::uint16_t kSshPort = 22;
constexpr std::string_view kHostKeyAlgorithms =
    "ssh-ed25519,ecdsa-sha2-nistp256,ecdsa-sha2-nistp384,ecdsa-sha2-nistp521,rsa-sha2-512,"
    "rsa-sha2-256";

// A failed login that the ssh program would not mend.
class Refusal : public Error {
 public:
  Refusal(const std::string& cause, std::string remedy)
      : Error(ErrorKind::kTransport, cause), remedy_(std::move(remedy)) {}

  StartFailure failure() const { return {Stage::kLogin, what(), remedy_}; }

 private:
  std::string remedy_;
};

// Skipping an unreadable file would make a changed key look like an unknown one.
std::string read_unless_missing(const std::string& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (file) return read_to_end(file);
  if (const int code = errno; code != ENOENT) throw system_error("read " + path, code);
  return "";
}

class Login {
 public:
  Login(const Route& route, Deadline deadline) : route_(&route), deadline_(deadline) {}

  std::unique_ptr<SshSession> run() const {
    const KnownHost known = read_known_hosts(known_as());
    // For another port than 22, ssh also reads the entries for the bare name.
    const KnownHost portless = read_known_hosts(route_->host);
    if (known.has_certificate_authority() || portless.has_certificate_authority()) {
      throw Error(ErrorKind::kTransport, "libssh2 checks no host certificates");
    }
    auto session = std::make_unique<SshSession>(connect(), deadline_);
    session->restrict_host_keys(host_key_algorithms(known));
    check_host_key(session->shake_hands(), known, portless);
    prove_identity(*session);
    return session;
  }

 private:
  std::uint16_t port() const { return route_->remote.ssh_port.value_or(kSshPort); }
  std::string known_as() const {
    return port() == kSshPort ? route_->host : fmt::format("[{}]:{}", route_->host, port());
  }
  std::string own_file(std::string_view name) const {
    return fmt::format("{}/.ssh/{}", account_.home, name);
  }

  KnownHost read_known_hosts(const std::string& name) const {
    KnownHost known(name);
    for (const std::string& file : Words{own_file("known_hosts"), "/etc/ssh/ssh_known_hosts"}) {
      known.read(read_unless_missing(file), file);
    }
    return known;
  }

  // Each address gets an equal share of the time, so that one that drops packets cannot use all of
  // it.
  Descriptor connect() const {
    std::vector<Endpoint> endpoints;
    try {
      endpoints = Endpoint::resolve(route_->host, port());
    } catch (const Error& error) {
      throw Refusal(error.what(), "Check its spelling");
    }
    std::vector<std::string> failures;
    for (const Endpoint& endpoint : endpoints) {
      const auto untried = static_cast<int>(endpoints.size() - failures.size());
      try {
        return connect_to(endpoint, {Deadline::after(deadline_.remaining() / untried)});
      } catch (const Error& error) {
        failures.push_back(fmt::format("{} ({})", endpoint.describe(), error.what()));
      }
    }
    throw Refusal(fmt::format("cannot connect to {}", fmt::join(failures, ", ")),
                  connection_remedy());
  }

  // The host must be asked for a type of key that it is known by, or its key would seem changed.
  static std::string host_key_algorithms(const KnownHost& known) {
    std::vector<std::string> algorithms = split_list(kHostKeyAlgorithms);
    const std::vector<std::string> known_types = known.key_types();
    std::erase_if(algorithms, [&](const std::string& algorithm) {
      const std::string type = algorithm.starts_with("rsa-sha2-") ? "ssh-rsa" : algorithm;
      return !known_types.empty() && std::ranges::count(known_types, type) == 0;
    });
    return fmt::format("{}", fmt::join(algorithms, ","));
  }

  void check_host_key(const std::string& key, const KnownHost& known,
                      const KnownHost& portless) const {
    KeyVerdict verdict = known.judge(key);
    // As in ssh, an entry without the port can accept a key, but cannot reject one.
    if (verdict.standing == KeyStanding::kUnknown &&
        portless.judge(key).standing != KeyStanding::kChanged) {
      verdict = portless.judge(key);
    }
    switch (verdict.standing) {
      case KeyStanding::kKnown:
        return;
      case KeyStanding::kRevoked:
        throw Refusal("its host key is revoked in " + verdict.place,
                      "Ask its administrator to give it a new key");
      case KeyStanding::kChanged:
        throw Refusal("its host key differs from the one in " + verdict.place,
                      changed_key_remedy(known_as()));
      case KeyStanding::kUnknown:
        remember(known.line_for(key));
    }
  }

  // Records the key, so that a later change is noticed. A single write keeps concurrent lines from
  // mixing.
  void remember(const std::string& line) const {
    const std::string path = own_file("known_hosts");
    const std::string before = read_file_or_nothing(path);
    const Descriptor file(::open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600));
    if (file) write_all(file.get(), before.empty() || before.ends_with('\n') ? line : "\n" + line);
  }

  void prove_identity(SshSession& session) const {
    const std::string user = route_->user.empty() ? account_.name : route_->user;
    const auto agent = Environment::current().text("SSH_AUTH_SOCK");
    if (agent && session.offer_agent_keys(user, *agent)) return;
    const std::string& named = route_->remote.ssh_identity_file;
    const Words files =
        named.empty() ? Words{own_file("id_ed25519"), own_file("id_ecdsa"), own_file("id_rsa")}
                      : Words{named.starts_with("~/") ? account_.home + named.substr(1) : named};
    for (const std::string& file : files) {
      if (session.offer_key_file(user, file)) return;
    }
    throw Error(
        ErrorKind::kTransport,
        fmt::format("libssh2 has no key that the host accepts{}",
                    SshSession::can_use_rsa() ? "" : ", and before 1.11 it cannot use RSA keys"));
  }

  const Route* route_;
  Deadline deadline_;
  Account account_ = own_account();
};

}  // namespace

SshOutcome run_by_libssh2(const Route& route, const std::string& command, Deadline deadline,
                          const Descriptor& stream, const Descriptor& errors) {
  std::unique_ptr<SshSession> session;
  try {
    session = Login(route, deadline).run();
    session->execute(command);
  } catch (const Refusal& refusal) {
    return refusal.failure();
  } catch (const Error& error) {
    return StartFailure{Stage::kLogin, error.what(),
                        "Install OpenSSH's ssh program here, which knows more ways to log in"};
  }
  try {
    return session->relay(stream, errors);
  } catch (const Error& error) {
    write_all(errors.get(), error.what());
    return ExitStatus{.code = kSshFailure};
  }
}

}  // namespace hvd::launcher
