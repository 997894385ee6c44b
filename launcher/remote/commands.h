// The command lines that start an agent on another host. They hold nothing of the job itself.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/environment.h"
#include "launcher/remote/route.h"

namespace hvd::launcher {

using Words = std::vector<std::string>;

// One word to sh, csh and fish alike.
std::string quote_word(std::string_view word);
std::string quote_words(const Words& words);

// Text for /bin/sh: --agent-command or this executable's path, and the agent's arguments.
std::string agent_script(const RemoteOptions& remote, const Words& extra_arguments = {});

// Text for a login shell of any family, which hands `script` to /bin/sh.
std::string login_command(std::string_view script);

// "ssh", the `options`, and then what the user said of the host.
Words ssh_command(const Route& route, const Words& options);

Words remote_shell_command(const Route& route, std::string_view script);

Words srun_command(const Route& route, std::string_view script);
// Without what would make srun give the agent one task's share, or this node's GPU numbers.
Environment srun_environment(const Environment& inherited);

}  // namespace hvd::launcher
