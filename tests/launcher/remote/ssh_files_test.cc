#include <catch2/catch.hpp>

#include "launcher/remote/known_hosts.h"
#include "launcher/remote/ssh_config.h"

namespace hvd::launcher {
namespace {

using namespace std::string_literals;
using Texts = std::vector<std::string>;

std::string key(const std::string& body) { return "\0\0\0\x0bssh-ed25519"s + body; }

std::string entry(const std::string& patterns, const std::string& body) {
  return patterns + KnownHost("").line_for(key(body), false);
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
  CHECK(standing("n1", KnownHost("n1").line_for(key("A"), true)) == KeyStanding::kKnown);
}

TEST_CASE("a comment, a negation, another port or another hash says nothing of a host") {
  const std::string file = entry("#n1,n1", "B") + entry("n*,!n1", "B") + entry("[n1]:2222", "B") +
                           KnownHost("n2").line_for(key("B"), true);
  CHECK(standing("n1", file) == KeyStanding::kUnknown);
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

TEST_CASE("paths in the SSH settings are expanded, and may hold blanks") {
  const SshConfig config(
      "hostname n1\nuser bob\nport 2222\nidentityfile ~/.ssh/%r@%h\nidentityfile /keys/100%%\n"
      "userknownhostsfile /my files/hosts ~/hosts2\n",
      {"me", "/home/me"});
  CHECK(config.identity_files() == Texts{"/home/me/.ssh/bob@n1", "/keys/100%"});
  CHECK(config.known_hosts_files("userknownhostsfile") ==
        Texts{"/my files/hosts", "/home/me/hosts2"});
  CHECK(config.known_as() == "[n1]:2222");
  CHECK_FALSE(config.obstacle());
}

TEST_CASE("IdentityAgent names the agent's socket, or turns it off") {
  const Environment environment({{"SSH_AUTH_SOCK", "/usual"}, {"OTHER", "/other"}});
  CHECK(SshConfig("", {}).agent_socket(environment) == "/usual");
  CHECK(SshConfig("identityagent $OTHER", {}).agent_socket(environment) == "/other");
  CHECK(SshConfig("identityagent none", {}).agent_socket(environment).empty());
}

}  // namespace
}  // namespace hvd::launcher
