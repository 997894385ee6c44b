// OpenSSH's known_hosts files. libssh2's own reader accepts revoked keys, and misses wildcards.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace hvd::launcher {

enum class KeyStanding : std::uint8_t { kKnown, kUnknown, kChanged, kRevoked };

struct KeyVerdict {
  KeyStanding standing = KeyStanding::kUnknown;
  std::string place;  // The "file:line" of the deciding entry.
};

// The entries for one host. A key is given as the bytes that the server sends.
class KnownHost {
 public:
  // `name` is "host", or "[host]:port".
  explicit KnownHost(std::string_view name);

  // Skips malformed lines, as ssh does.
  void read(std::string_view text, std::string_view file);

  KeyVerdict judge(std::string_view key) const;
  // Such as "ssh-ed25519". The server must be asked for one of these, or it may show another key.
  std::vector<std::string> key_types() const;
  bool has_certificate_authority() const { return has_certificate_authority_; }

  // The line to add to known_hosts for `key`.
  std::string line_for(std::string_view key) const;

 private:
  struct Entry {
    std::string key;
    std::string place;
  };

  bool is_named_by(std::string_view patterns) const;

  std::string name_;
  std::vector<Entry> trusted_;
  std::vector<Entry> revoked_;
  bool has_certificate_authority_ = false;
};

}  // namespace hvd::launcher
