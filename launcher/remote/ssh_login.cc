#include "launcher/remote/ssh_login.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "common/error.h"
#include "launcher/remote/known_hosts.h"
#include "launcher/remote/ssh_config.h"
#include "launcher/remote/ssh_session.h"
#include "launcher/system/descriptors.h"
#include "net/dial.h"
#include "net/link_health.h"

namespace hvd::launcher {
namespace {

// A job may print nothing for hours, and firewalls forget a connection after minutes.
constexpr std::chrono::seconds kKeepAliveTime{30};
constexpr std::string_view kDefaultHostKeyAlgorithms =
    "ssh-ed25519,ecdsa-sha2-nistp256,ecdsa-sha2-nistp384,ecdsa-sha2-nistp521,rsa-sha2-512,"
    "rsa-sha2-256";

// A final login failure. Any other Error means that the ssh program should be tried.
class Refusal : public Error {
 public:
  Refusal(const std::string& cause, std::string remedy)
      : Error(ErrorKind::kTransport, cause), remedy_(std::move(remedy)) {}

  StartFailure failure() const { return {Stage::kLogin, what(), remedy_}; }

 private:
  std::string remedy_;
};

[[noreturn]] void leave_to_ssh(const std::string& reason) {
  throw Error(ErrorKind::kTransport, reason);
}

Descriptor connect_with_keep_alive(const Endpoint& endpoint, Deadline deadline) {
  Descriptor socket = connect_to(endpoint, {deadline});
  probe_when_idle(socket.get(), kKeepAliveTime);
  return socket;
}

// Skipping an unreadable file would make a changed key look like an unknown one.
std::string read_or_leave_to_ssh(const std::string& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (file) return read_to_end(file);
  const int code = errno;
  // It may be two paths, or hold a token or a variable that only ssh expands.
  const bool may_be_misread = path.find_first_of(" %$~") != std::string::npos;
  if (code != ENOENT || may_be_misread) leave_to_ssh(system_error("read " + path, code).what());
  return "";
}

class Login {
 public:
  Login(const SshConfig& config, Deadline deadline)
      : config_(&config), deadline_(deadline), known_(read_known_hosts(config.known_as())) {}

  std::unique_ptr<SshSession> run() {
    if (const auto obstacle = config_->obstacle()) leave_to_ssh(*obstacle);
    // For a non-default port, ssh also trusts a certificate authority for the bare host name.
    if (known_.has_certificate_authority() ||
        (config_->known_as().starts_with('[') &&
         read_known_hosts(config_->text("hostname")).has_certificate_authority())) {
      leave_to_ssh("libssh2 checks no host certificates");
    }
    find_key_files();
    if (key_files_.empty() && agent_socket_.empty()) leave_to_ssh(explain_no_entry());

    auto session = std::make_unique<SshSession>(connect(), deadline_);
    choose_algorithms(*session);
    check_host_key(session->shake_hands());
    if (!prove_identity(*session)) leave_to_ssh(explain_no_entry());
    return session;
  }

 private:
  KnownHost read_known_hosts(const std::string& name) const {
    KnownHost known(name);
    for (const std::string_view keyword : {"userknownhostsfile", "globalknownhostsfile"}) {
      for (const std::string& file : config_->known_hosts_files(keyword)) {
        known.read(read_or_leave_to_ssh(file), file);
      }
    }
    return known;
  }

  // Each address gets an equal share of the time, so that one that drops packets cannot use all of
  // it.
  Descriptor connect() const {
    std::vector<Endpoint> endpoints;
    try {
      endpoints = Endpoint::resolve(config_->text("hostname"), config_->port());
    } catch (const Error& error) {
      throw Refusal(error.what(), "Check its spelling, or give it a HostName in ~/.ssh/config");
    }
    const std::string family = config_->text("addressfamily");
    std::erase_if(endpoints, [&](const Endpoint& endpoint) {
      return family == (endpoint.address()->sa_family == AF_INET ? "inet6" : "inet");
    });
    if (endpoints.empty()) leave_to_ssh("the host has no address of its AddressFamily");
    std::vector<std::string> failures;
    for (const Endpoint& endpoint : endpoints) {
      const auto untried = static_cast<int>(endpoints.size() - failures.size());
      try {
        return connect_with_keep_alive(endpoint, Deadline::after(deadline_.remaining() / untried));
      } catch (const Error& error) {
        failures.push_back(fmt::format("{} ({})", endpoint.describe(), error.what()));
      }
    }
    throw Refusal(fmt::format("cannot connect to {}", fmt::join(failures, ", ")),
                  connection_remedy());
  }

  void choose_algorithms(SshSession& session) const {
    std::vector<std::string> host_keys = split_list(config_->text("hostkeyalgorithms"));
    if (host_keys.empty()) host_keys = split_list(kDefaultHostKeyAlgorithms);
    const std::vector<std::string> known_types = known_.key_types();
    std::erase_if(host_keys, [&](const std::string& algorithm) {
      const std::string type = algorithm.starts_with("rsa-sha2-") ? "ssh-rsa" : algorithm;
      return algorithm.find("-cert-") != std::string::npos ||
             (!known_types.empty() && std::ranges::count(known_types, type) == 0);
    });
    if (host_keys.empty()) leave_to_ssh("libssh2 knows no type of key that the host is known by");
    session.restrict_to(LIBSSH2_METHOD_HOSTKEY, fmt::format("{}", fmt::join(host_keys, ",")));
    session.restrict_to(LIBSSH2_METHOD_KEX, config_->text("kexalgorithms"));
    for (const int method : {LIBSSH2_METHOD_CRYPT_CS, LIBSSH2_METHOD_CRYPT_SC}) {
      session.restrict_to(method, config_->text("ciphers"));
    }
    for (const int method : {LIBSSH2_METHOD_MAC_CS, LIBSSH2_METHOD_MAC_SC}) {
      session.restrict_to(method, config_->text("macs"));
    }
  }

  void check_host_key(const std::string& key) const {
    KeyVerdict verdict = known_.judge(key);
    if (verdict.standing == KeyStanding::kUnknown && config_->known_as().starts_with('[')) {
      // As in ssh, an entry without the port can accept a key, but cannot reject one.
      const KeyVerdict portless = read_known_hosts(config_->text("hostname")).judge(key);
      if (portless.standing != KeyStanding::kChanged) verdict = portless;
    }
    switch (verdict.standing) {
      case KeyStanding::kKnown:
        return;
      case KeyStanding::kRevoked:
        throw Refusal("its host key is revoked in " + verdict.place,
                      "Ask its administrator to give it a new key");
      case KeyStanding::kChanged:
        if (config_->is_off("stricthostkeychecking")) return;
        throw Refusal("its host key differs from the one in " + verdict.place,
                      changed_key_remedy(config_->known_as()));
      case KeyStanding::kUnknown:
        if (config_->is_on("stricthostkeychecking")) {
          throw Refusal("its host key is not known, and StrictHostKeyChecking is yes",
                        "Add its key to ~/.ssh/known_hosts");
        }
        remember(key);
    }
  }

  // Records the key, so that a later change is noticed. A single write keeps concurrent lines from
  // mixing.
  void remember(const std::string& key) const {
    const std::vector<std::string> files = config_->known_hosts_files("userknownhostsfile");
    if (files.empty()) return;
    const std::string before = read_file_or_nothing(files[0]);
    const Descriptor file(
        ::open(files[0].c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600));
    const std::string line = known_.line_for(key, config_->is_on("hashknownhosts"));
    if (file) write_all(file.get(), before.empty() || before.ends_with('\n') ? line : "\n" + line);
  }

  // Do not offer a key that cannot work, since servers count failed attempts.
  bool is_usable(std::string_view key) {
    if (key_type(key) != "ssh-rsa" || SshSession::can_use_rsa()) return true;
    has_skipped_rsa_ = true;
    return false;
  }

  void find_key_files() {
    for (const std::string& file : config_->identity_files()) {
      public_keys_.push_back(parse_public_key(read_file_or_nothing(file + ".pub")));
      if (::access(file.c_str(), R_OK) == 0 && is_usable(public_keys_.back())) {
        key_files_.push_back(file);
      }
    }
  }

  bool prove_identity(SshSession& session) {
    const std::string user = config_->text("user");
    const auto is_suitable = [this](std::string_view key) {
      return (!config_->is_on("identitiesonly") || std::ranges::count(public_keys_, key) > 0) &&
             is_usable(key);
    };
    if (!agent_socket_.empty() && session.offer_agent_keys(user, agent_socket_, is_suitable)) {
      return true;
    }
    return std::ranges::any_of(
        key_files_, [&](const std::string& file) { return session.offer_key_file(user, file); });
  }

  std::string explain_no_entry() const {
    return has_skipped_rsa_ ? "libssh2 before 1.11 cannot use RSA keys"
                            : "libssh2 has no key that the host accepts";
  }

  const SshConfig* config_;
  Deadline deadline_;
  KnownHost known_;
  std::string agent_socket_ = config_->agent_socket(Environment::current());
  std::vector<std::string> key_files_;
  std::vector<std::string> public_keys_;
  bool has_skipped_rsa_ = false;
};

Words ssh_program_command(const Route& route, const std::optional<SshConfig>& config,
                          const std::string& command) {
  // No ControlMaster, since killing ours would close the user's other sessions. No port forwarding,
  // since the ports would clash from the second host on.
  Words options{"-T",
                "-x",
                "-oBatchMode=yes",
                "-oControlMaster=no",
                "-oClearAllForwardings=yes",
                "-oRemoteCommand=none"};
  if (config && config->text("stricthostkeychecking") == "ask") {
    options.emplace_back("-oStrictHostKeyChecking=accept-new");
  }
  Words words = ssh_command(route, options);
  words.push_back(command);
  return words;
}

}  // namespace

SshOutcome run_over_ssh(const Route& route, const std::string& command, Deadline deadline,
                        const Descriptor& stream, const Descriptor& errors) {
  std::optional<SshConfig> config;
  std::unique_ptr<SshSession> session;
  try {
    config = SshConfig::resolve(route);
    session = Login(*config, deadline).run();
    session->execute(command);
  } catch (const Refusal& refusal) {
    return refusal.failure();
  } catch (const Error& error) {
    return NeedsSshProgram{error.what(), ssh_program_command(route, config, command)};
  }
  try {
    return session->relay(stream, errors);
  } catch (const Error& error) {
    write_all(errors.get(), error.what());
    return ExitStatus{.code = kSshFailure};
  }
}

}  // namespace hvd::launcher
