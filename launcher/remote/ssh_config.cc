#include "launcher/remote/ssh_config.h"

#include <fmt/core.h>

#include <array>
#include <filesystem>
#include <sstream>

#include "launcher/remote/commands.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/process.h"

namespace hvd::launcher {
namespace {

constexpr std::uint16_t kDefaultPort = 22;

// Spelled as in ssh_config(5), for the message.
constexpr auto kBeyondLibssh2 = std::to_array<std::string_view>(
    {"ProxyJump", "ProxyCommand", "KnownHostsCommand", "RevokedHostKeys", "VerifyHostKeyDNS",
     "CheckHostIP", "BindAddress", "BindInterface", "ForwardAgent", "GSSAPIDelegateCredentials",
     "CertificateFile"});

std::string default_listing(const Route& route, const Account& account) {
  std::string listing = fmt::format(
      "hostname {}\nuser {}\nport {}\nuserknownhostsfile ~/.ssh/known_hosts\n"
      "globalknownhostsfile /etc/ssh/ssh_known_hosts\n",
      route.host, route.user.empty() ? account.name : route.user,
      route.remote.ssh_port.value_or(kDefaultPort));
  if (!route.remote.ssh_identity_file.empty()) {
    return listing + "identityfile " + route.remote.ssh_identity_file;
  }
  for (const std::string_view type : {"rsa", "ecdsa", "ed25519"}) {
    listing += fmt::format("identityfile ~/.ssh/id_{}\n", type);
  }
  return listing;
}

}  // namespace

SshConfig SshConfig::resolve(const Route& route) {
  const Descriptor nothing = open_null_device();
  Pipe listing = Pipe::open();
  pid_t ssh = 0;
  try {
    ssh = spawn({.program = "ssh",
                 .arguments = ssh_command(route, {"-G"}),
                 .environment = Environment::current(),
                 .standard_descriptors = {nothing.get(), listing.writer.get(), nothing.get()},
                 .dies_with_parent = true});
  } catch (const StartError&) {
    const Account account = own_account();
    return {default_listing(route, account), account};
  }
  listing.writer.close();
  const std::string text = read_to_end(listing.reader);
  const ExitStatus status = wait_for(ssh);
  SshConfig config(text, own_account());
  if (!status.is_success() || config.text("hostname").empty()) {
    throw Error(ErrorKind::kSystem, "'ssh -G' gave no settings, and " + status.describe());
  }
  return config;
}

SshConfig::SshConfig(std::string_view listing, Account account) : account_(std::move(account)) {
  std::istringstream lines{std::string(listing)};
  for (std::string line; std::getline(lines, line);) {
    const std::size_t blank = line.find(' ');
    if (blank != std::string::npos)
      settings_.emplace(line.substr(0, blank), line.substr(blank + 1));
  }
}

std::string SshConfig::text(std::string_view keyword) const {
  const auto found = settings_.find(keyword);
  return found == settings_.end() || found->second == "none" ? "" : found->second;
}

bool SshConfig::is_on(std::string_view keyword) const {
  return text(keyword) == "yes" || text(keyword) == "true";
}

bool SshConfig::is_off(std::string_view keyword) const {
  return text(keyword) == "no" || text(keyword) == "false";
}

std::uint16_t SshConfig::port() const {
  return static_cast<std::uint16_t>(parse_integer(text("port")).value_or(kDefaultPort));
}

std::string SshConfig::known_as() const {
  if (!text("hostkeyalias").empty()) return text("hostkeyalias");
  if (port() == kDefaultPort) return text("hostname");
  return fmt::format("[{}]:{}", text("hostname"), port());
}

std::vector<std::string> SshConfig::identity_files() const {
  std::vector<std::string> files;
  for (const auto& [keyword, value] : settings_) {
    if (keyword == "identityfile") files.push_back(expand(value));
  }
  return files;
}

// ssh does not quote the paths, so a blank separates two only if the next word looks like a path.
std::vector<std::string> SshConfig::known_hosts_files(std::string_view keyword) const {
  std::vector<std::string> files;
  std::istringstream words(text(keyword));
  for (std::string word; std::getline(words, word, ' ');) {
    if (files.empty() || word.starts_with('/') || word.starts_with('~')) {
      files.push_back(expand(word));
    } else {
      files.back() += " " + word;
    }
  }
  return files;
}

std::string SshConfig::agent_socket(const Environment& environment) const {
  const std::string agent =
      settings_.contains("identityagent") ? text("identityagent") : "SSH_AUTH_SOCK";
  if (agent == "SSH_AUTH_SOCK") return environment.text(agent).value_or("");
  return agent.starts_with('$') ? environment.text(agent.substr(1)).value_or("") : expand(agent);
}

std::optional<std::string> SshConfig::obstacle() const {
  for (const std::string_view setting : kBeyondLibssh2) {
    const std::string keyword = to_lower(setting);
    if (!text(keyword).empty() && !is_off(keyword)) return fmt::format("{} is set", setting);
  }
  if (is_off("pubkeyauthentication")) return "PubkeyAuthentication is off";
  std::error_code unknown;
  if (std::filesystem::exists(expand(text("controlpath")), unknown)) {
    return "a shared connection is open (ControlPath)";
  }
  return std::nullopt;
}

// Rarer tokens are left unexpanded. The file is then not found, and we fall back to the ssh
// program.
std::string SshConfig::expand(std::string_view path) const {
  const std::map<char, std::string> tokens{
      {'%', "%"},          {'d', account_.home}, {'u', account_.name}, {'h', text("hostname")},
      {'n', text("host")}, {'p', text("port")},  {'r', text("user")}};
  std::string expanded;
  if (path.starts_with("~/")) {
    expanded = account_.home;
    path.remove_prefix(1);
  }
  for (std::size_t at = 0; at < path.size(); ++at) {
    if (path[at] == '%' && at + 1 < path.size() && tokens.contains(path[at + 1])) {
      expanded += tokens.at(path[++at]);
    } else {
      expanded += path[at];
    }
  }
  return expanded;
}

}  // namespace hvd::launcher
