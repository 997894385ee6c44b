#include "launcher/agent/agent_main.h"

#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "launcher/agent/agent.h"
#include "launcher/agent/greeting.h"
#include "launcher/system/descendants.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/process.h"

namespace hvd::launcher {
namespace {

// Continues a stopped agent once the launcher has closed the connection, so that it kills its
// ranks.
void watch_over_stopped(pid_t agent) {
  constexpr int kLookMilliseconds = 200;
  pollfd connection{.fd = STDIN_FILENO, .events = POLLRDHUP};
  while (is_stopped(agent)) {
    if (::poll(&connection, 1, kLookMilliseconds) > 0) ::kill(agent, SIGCONT);
  }
}

// The keeper is the agent's parent process. If the agent is killed, the kernel kills the ranks, and
// the keeper inherits and kills their children. It keeps the connection open until then, so the
// launcher sees it close only when the host is clean. A scheduler sees the keeper as its task, and
// signals it.
int keep(pid_t agent) {
  ::prctl(PR_SET_NAME, "hvd-keeper");
  for (;;) {
    watch_over_stopped(agent);
    if (const auto status = try_wait_for(agent)) {
      kill_and_reap_descendants();
      return status->shell_status();
    }
    const int signal = await_signal(Agent::signals_to_watch());
    for (std::size_t index = 0; index < kRelayedSignals.size(); ++index) {
      if (signal == kRelayedSignals[index]) ::kill(agent, keeper_signal(index));
    }
  }
}

int serve(std::optional<Tls> tls) {
  // In a group of its own, the agent gets a scheduler's signal only if the ranks get it too.
  leave_process_group();
  adopt_orphans();
  Agent agent(Descriptor{STDIN_FILENO}, Descriptor{STDOUT_FILENO}, std::move(tls));
  agent.run();
  return 0;
}

}  // namespace

int agent_main(const std::vector<std::string>& arguments) {
  ::prctl(PR_SET_NAME, kAgentName);
  close_inherited_descriptors();
  // A scheduler signals every process of a job. The launcher decides what to do about that, and the
  // agent must survive to carry it out.
  for (const int signal : {SIGHUP, SIGQUIT, SIGPIPE}) ignore_signal(signal);
  block_signals(Agent::signals_to_watch());
  std::optional<Tls> tls = contact_launcher(arguments);
  adopt_orphans();
  const pid_t agent = ::fork();
  if (agent < 0) throw system_error("start the agent");
  return agent == 0 ? serve(std::move(tls)) : keep(agent);
}

}  // namespace hvd::launcher
