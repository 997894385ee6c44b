#include "launcher/remote/start_failure.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <vector>

#include "common/variables.h"
#include "launcher/remote/commands.h"
#include "net/port_range.h"

namespace hvd::launcher {
namespace {

constexpr int kNotFound = 127;
constexpr int kNotExecutable = 126;
constexpr std::string_view kInstallRemedy =
    "Install this version of Roundel there under the same path, or name its horovodrun with "
    "--agent-command";

bool mentions(std::string_view text, std::string_view words) {
  return text.find(words) != std::string_view::npos;
}

std::string trial_remedy(const Route& route) {
  if (route.transport == Transport::kSrun) {
    return fmt::format("Check that 'srun --overlap -N1 -n1 -w {} true' works here", route.host);
  }
  if (route.is_mute) {
    return fmt::format(
        "Check that '{}' runs a command on {}, and that the home directory is shared. The agent's "
        "own words are in the job's error file",
        route.remote.shell, route.host);
  }
  if (route.transport == Transport::kShell) {
    return fmt::format("Check that '{}' runs a command on {} without asking anything",
                       route.remote.shell, route.host);
  }
  Words trial = ssh_command(route, {});
  std::erase(trial, "--");
  return fmt::format("Check that '{} true' works without asking anything", quote_words(trial));
}

std::string ssh_remedy(const Route& route, std::string_view output) {
  if (mentions(output, "Permission denied")) {
    return "Add your public key to ~/.ssh/authorized_keys there. Name the key with -i, or if it "
           "has a passphrase, load it with ssh-add";
  }
  if (mentions(output, "HAS CHANGED")) return changed_key_remedy(route.host);
  if (mentions(output, "Could not resolve")) {
    return "Check its spelling, or give it a HostName in ~/.ssh/config";
  }
  if (mentions(output, "connect to host")) return connection_remedy();
  return trial_remedy(route);
}

std::string_view name_of(Transport transport) {
  if (transport == Transport::kSrun) return "srun";
  return transport == Transport::kLocal ? "the agent" : "the remote shell";
}

}  // namespace

std::string cite_output(std::string_view output) {
  std::vector<std::string> lines;
  std::istringstream stream{std::string(output)};
  for (std::string line; std::getline(stream, line);) {
    // Control characters could redraw the user's terminal.
    std::erase_if(line, [](unsigned char letter) { return letter < ' ' || letter == 0x7f; });
    if (line.find_first_not_of("@ ") != std::string::npos) lines.push_back(line);
  }
  return lines.empty() ? "" : fmt::format(", and said: \"{}\"", fmt::join(lines, " | "));
}

bool was_turned_away(const Route& route, const ExitStatus& status, std::string_view output,
                     int retries) {
  // A jump host that fails permanently prints the same messages, after its own.
  constexpr std::array kLastingCauses{"open failed", "denied", "refused", "resolve",
                                      "verification"};
  if (route.transport != Transport::kSsh || status.code != kSshFailure ||
      std::ranges::any_of(kLastingCauses, [&](const char* it) { return mentions(output, it); })) {
    return false;
  }
  if (mentions(output, "_exchange_identification") || mentions(output, "timed out")) return true;
  // Newer clients say only that the connection was closed, and twice if a jump host closed it. Said
  // once, it may also mean a failed login, and more than two of those would lock the user out.
  const auto closures = std::ranges::count_if(split_at(output, '\n'), [](std::string_view line) {
    return line.starts_with("Connection closed by") || line.starts_with("Connection reset by");
  });
  return closures > 1 || (closures == 1 && retries == 0);
}

StartFailure explain_early_end(const Route& route, const ExitStatus& status,
                               std::string_view output) {
  const std::string ending = status.describe() + cite_output(output);
  if (route.transport == Transport::kSsh && status.code == kSshFailure) {
    if (!cite_output(output).empty())
      return {Stage::kLogin, "ssh " + ending, ssh_remedy(route, output)};
    return {Stage::kAgent,
            "ssh " + ending + " and said nothing, as when the agent is killed by a signal",
            fmt::format("{}. {}", trial_remedy(route), kInstallRemedy)};
  }
  const std::string cause = fmt::format("{} {}", name_of(route.transport), ending);
  if (route.is_local()) return {Stage::kAgent, cause, "Check this machine's limits with ulimit -a"};
  if (!status.start_error.empty() || mentions(output, "--rsh: ")) {
    return {Stage::kLogin, cause, "Install that program here, or name another with --rsh"};
  }
  if (status.code == kNotFound || status.code == kNotExecutable) {
    return {Stage::kAgent, "the agent was not found or cannot run: " + cause,
            std::string(kInstallRemedy)};
  }
  if (route.transport != Transport::kSsh) return {Stage::kLogin, cause, trial_remedy(route)};
  return {Stage::kAgent, "no agent answered: " + cause,
          fmt::format("{}. Login scripts must not exit or start another shell", kInstallRemedy)};
}

StartFailure explain_silence(const Route& route, std::chrono::seconds limit,
                             std::string_view output) {
  return {Stage::kLogin,
          fmt::format("no agent answered within {} s; {} was still running{}", limit.count(),
                      name_of(route.transport), cite_output(output)),
          fmt::format("{}. If the host is only slow, raise --start-timeout or {}",
                      trial_remedy(route), variables::kStartTimeout)};
}

StartFailure explain_other_version(std::string_view theirs, std::string_view ours) {
  return {Stage::kAgent,
          fmt::format("its agent is version {}, but this horovodrun is {}", theirs, ours),
          std::string(kInstallRemedy)};
}

StartFailure explain_unreachable_launcher(std::string_view attempts) {
  return {Stage::kNetwork, fmt::format("it cannot reach horovodrun: {}", attempts),
          fmt::format("Check its routes to the host of horovodrun. {}", kFirewallAdvice)};
}

StartFailure explain_local_limit(const std::string& cause) {
  return {Stage::kLogin, cause, "Check this machine's limits with ulimit -a"};
}

std::string connection_remedy() {
  return "Check the host's name, that it is up, and that sshd listens on that port (see -p)";
}

std::string changed_key_remedy(std::string_view known_as) {
  return fmt::format(
      "If the host was reinstalled, forget its old key with: ssh-keygen -R {}. Otherwise tell its "
      "administrator",
      quote_word(known_as));
}

}  // namespace hvd::launcher
