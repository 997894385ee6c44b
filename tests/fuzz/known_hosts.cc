// Fuzzes the reader of known_hosts files. The input is such a file.
#include "launcher/remote/known_hosts.h"

#include <string>

#include "target.h"

namespace hvd::fuzz {
namespace {

using launcher::KeyStanding;
using launcher::KnownHost;

// One key, as bytes and as the seeds list it.
const std::string kListedKey("\0\0\0\x0bssh-ed25519key", 18);
const std::string kListedLine = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5a2V5";

void try_for_host(const std::string& name, std::string_view text) {
  const auto after = [&](const std::string& file) {
    KnownHost host(name);
    host.read(file, "file");
    return host;
  };
  const std::string file = std::string(text) + '\n';
  const KnownHost host = after(file);
  const KeyStanding standing = host.judge(kListedKey).standing;

  const std::string foreign_key = kListedKey + std::string(text.size() + 1, 'x');
  require(host.judge(foreign_key).standing ==
              (host.key_types().empty() ? KeyStanding::kUnknown : KeyStanding::kChanged),
          "a key that is not in the file is never trusted");
  require(host.judge("").standing != KeyStanding::kKnown, "an empty key is never trusted");

  KnownHost by_line(name);
  for (Cutter lines(text); !lines.rest().empty();) by_line.read(lines.line(), "file");
  require(by_line.judge(kListedKey).standing == standing &&
              by_line.key_types() == host.key_types() &&
              by_line.has_certificate_authority() == host.has_certificate_authority(),
          "no line changes the meaning of another");

  require(after(file + host.line_for(kListedKey)).judge(kListedKey).standing ==
              (standing == KeyStanding::kRevoked ? standing : KeyStanding::kKnown),
          "a line that we add makes its key known, unless that is revoked");
  const std::string revocation = "@revoked * " + kListedLine + '\n';
  for (const std::string& revoking : {revocation + file, file + revocation}) {
    require(after(revoking).judge(kListedKey).standing == KeyStanding::kRevoked,
            "nothing outweighs a revocation");
  }
}

}  // namespace

void try_input(std::string_view input) {
  try_for_host("node1", input);
  try_for_host("[node1]:2222", input);
}

}  // namespace hvd::fuzz
