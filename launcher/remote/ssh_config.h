// The user's SSH settings for one host, as `ssh -G` resolves them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/remote/route.h"
#include "launcher/system/account.h"

namespace hvd::launcher {

class SshConfig {
 public:
  // Blocks while `ssh -G` runs, and throws an Error if that fails. Without an ssh program, the
  // settings are OpenSSH's defaults.
  static SshConfig resolve(const Route& route);

  // `listing` has a lower-case keyword and its value on each line.
  SshConfig(std::string_view listing, Account account);

  // Empty if it is not set, or is "none".
  std::string text(std::string_view keyword) const;
  bool is_on(std::string_view keyword) const;
  bool is_off(std::string_view keyword) const;

  std::uint16_t port() const;
  // The host's name in known_hosts files.
  std::string known_as() const;
  std::vector<std::string> identity_files() const;
  std::vector<std::string> known_hosts_files(std::string_view keyword) const;
  // Empty if ssh-agent is not to be used.
  std::string agent_socket(const Environment& environment) const;

  // The setting, if any, that only the ssh program can honour.
  std::optional<std::string> obstacle() const;

 private:
  std::string expand(std::string_view path) const;

  std::multimap<std::string, std::string, std::less<>> settings_;
  Account account_;
};

}  // namespace hvd::launcher
