#include <catch2/catch.hpp>

#include "launcher/remote/known_hosts.h"

namespace hvd::launcher {
namespace {

using namespace std::string_literals;

// The name n1, hashed as by ssh-keygen -H.
constexpr const char* kHashedName = "|1|MDEyMzQ1Njc4OWFiY2RlZmdoaWo=|+D/5W8phZ0M8jnj4Z5pwrNewFZo=";

std::string key(const std::string& body) { return "\0\0\0\x0bssh-ed25519"s + body; }

std::string entry(const std::string& patterns, const std::string& body) {
  return patterns + KnownHost("").line_for(key(body));
}

KeyStanding standing(const std::string& name, const std::string& file) {
  KnownHost host(name);
  host.read(file, "known_hosts");
  return host.judge(key("A")).standing;
}

TEST_CASE("a host is known by a name, a wildcard or a hash, in any case") {
  CHECK(standing("n1", entry("login,n1", "A")) == KeyStanding::kKnown);
  CHECK(standing("Node12.lan", entry("node??.*", "A")) == KeyStanding::kKnown);
  CHECK(standing("[n1]:2222", entry("[n*]:2222", "A")) == KeyStanding::kKnown);
  CHECK(standing("n1", entry(kHashedName, "A")) == KeyStanding::kKnown);
}

TEST_CASE("a comment, a negation, another port or another hash says nothing of a host") {
  const std::string file = entry("#n1,n1", "B") + entry("n*,!n1", "B") + entry("[n1]:2222", "B");
  CHECK(standing("n1", file) == KeyStanding::kUnknown);
  CHECK(standing("n2", entry(kHashedName, "B")) == KeyStanding::kUnknown);
}

TEST_CASE("lines that make no sense hide no others") {
  const std::string junk = "n1\nn1 ssh-ed25519 ===\n|1|\n|1|x|y z\n@revoked\n\xff\n\n";
  CHECK(standing("n1", junk) == KeyStanding::kUnknown);
  CHECK(standing("n1", junk + entry("n1", "A")) == KeyStanding::kKnown);
}

TEST_CASE("any matching entry vouches for a key, unless one revokes it") {
  CHECK(standing("n1", entry("n1", "B")) == KeyStanding::kChanged);
  CHECK(standing("n1", entry("n1", "B") + entry("n1", "A")) == KeyStanding::kKnown);
  CHECK(standing("n1", entry("n1", "A") + entry("@revoked *", "A")) == KeyStanding::kRevoked);
}

}  // namespace
}  // namespace hvd::launcher
