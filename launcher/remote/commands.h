// Builds the command lines that start an agent on another host. They contain nothing about the job.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/deadline.h"
#include "common/environment.h"
#include "launcher/remote/route.h"
#include "launcher/system/text.h"

namespace hvd::launcher {

// Text for /bin/sh: --agent-command or this executable's path, and the agent's arguments.
std::string agent_script(const RemoteOptions& remote, const Words& extra_arguments = {});

// A command that any login shell understands, and that runs `script` in /bin/sh.
std::string login_command(std::string_view script);

// "ssh", the `options`, and then the user's port, key, user name and host.
Words ssh_command(const Route& route, const Words& options);

// Runs `script` through the ssh program, without any prompt. `settings` is what ssh -G prints for
// the host.
Words ssh_login_command(const Route& route, std::string_view settings, Clock::duration time_left,
                        std::string_view script);

// srun and many remote shells send their whole environment to the other host in the clear. So they
// get only the variables that they need, and those that HOROVOD_RSH_VARIABLES names. The ranks get
// the rest through the agent's encrypted connection.
Words remote_shell_command(const Route& route, std::string_view script);
Environment remote_shell_environment(const Route& route, const Environment& inherited);

Words srun_command(const Route& route, std::string_view script);
// Slurm 22.05 refuses a step's --gres if the job's GPUs are uneven, and needs --gpus, on
// which 24.11 hangs. If srun's `output` is that refusal, this changes the route and returns true.
bool reword_refused_gpu_request(Route& route, std::string_view output);
// srun's environment also lacks the variables that would make srun limit the agent to one task's
// share, or to this node's GPUs.
Environment srun_environment(const Environment& inherited);

}  // namespace hvd::launcher
