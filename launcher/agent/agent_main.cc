#include "launcher/agent/agent_main.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "launcher/agent/agent.h"
#include "launcher/system/descendants.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/spawn.h"

namespace hvd::launcher {
namespace {

// The keeper is the agent's parent. If the agent is killed, the kernel kills the ranks but not
// their children; those pass to the keeper. It holds the connection open meanwhile, so the launcher
// sees the end only when the host is clean.
int keep(pid_t agent) {
  ::prctl(PR_SET_NAME, "hvd-keeper");
  const ExitStatus status = wait_for(agent);
  exterminate_descendants();
  return status.shell_status();
}

int serve() {
  adopt_orphans();
  Agent agent(Descriptor{STDIN_FILENO}, Descriptor{STDOUT_FILENO});
  agent.run();
  return 0;
}

}  // namespace

int agent_main() {
  ::prctl(PR_SET_NAME, kAgentName);
  close_inherited_descriptors();
  // A scheduler signals every process of a job. The launcher decides what that means, and the agent
  // must stay to carry it out.
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGPIPE}) {
    ignore_signal(signal);
  }
  adopt_orphans();
  const pid_t agent = ::fork();
  if (agent < 0) throw system_error("start the agent");
  return agent == 0 ? serve() : keep(agent);
}

}  // namespace hvd::launcher
