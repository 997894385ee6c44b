#include "launcher/remote/commands.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "launcher/agent/agent_main.h"
#include "launcher/plan/program.h"

namespace hvd::launcher {
namespace {

constexpr std::string_view kHostPlaceholder = "{host}";

// srun reads these as options. sbatch sets most of them, to describe the job's own tasks.
constexpr auto kStepOptionPrefixes = std::to_array<std::string_view>(
    {"SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPUS_PER_", "SRUN_CPUS_PER_TASK", "SLURM_GPUS",
     "SLURM_GPU_BIND", "SLURM_TRES_", "SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_DISTRIBUTION",
     "SLURM_HINT", "SLURM_EXACT", "SLURM_EXCLUSIVE", "SLURM_LABELIO", "SLURM_STD", "SRUN_INPUT",
     "SRUN_OUTPUT", "SRUN_ERROR"});

bool is_simple_command(std::string_view text) {
  const std::string_view first_word = text.substr(0, text.find(' '));
  return (first_word.empty() || quote_word(first_word) == first_word) && first_word != "exec" &&
         text.find_first_of(";&|\n") == std::string_view::npos;
}

}  // namespace

std::string agent_script(const RemoteOptions& remote, const Words& extra_arguments) {
  Words arguments{std::string(kAgentArgument)};
  arguments.insert(arguments.end(), extra_arguments.begin(), extra_arguments.end());
  const std::string program =
      remote.agent_command.empty()
          ? "exec " + quote_word(std::filesystem::read_symlink("/proc/self/exe").native())
          : remote.agent_command;
  return program + " " + quote_words(arguments);
}

std::string login_command(std::string_view script) {
  return "exec /bin/sh -c " + quote_word(script);
}

Words ssh_command(const Route& route, const Words& options) {
  Words words{"ssh"};
  words.insert(words.end(), options.begin(), options.end());
  const RemoteOptions& remote = route.remote;
  if (remote.ssh_port) words.insert(words.end(), {"-p", std::to_string(*remote.ssh_port)});
  if (!remote.ssh_identity_file.empty())
    words.insert(words.end(), {"-i", remote.ssh_identity_file});
  if (!route.user.empty()) words.insert(words.end(), {"-l", route.user});
  words.insert(words.end(), {"--", route.host});
  return words;
}

// Some remote shells execute the command's words directly, and others join them for a shell. The
// last three words work for both: when joined, they run "/bin/sh -c :", which does nothing, and
// then the script.
Words remote_shell_command(const Route& route, std::string_view script) {
  std::string text = route.remote.shell;
  // With exec, the remote shell replaces /bin/sh, and so dies with us even if it hangs.
  if (is_simple_command(text)) text.insert(0, "exec ");
  const std::string host = quote_word(route.destination());
  if (text.find(kHostPlaceholder) == std::string::npos) text += " " + host;
  for (std::size_t at = 0; (at = text.find(kHostPlaceholder, at)) != std::string::npos;) {
    text.replace(at, kHostPlaceholder.size(), host);
    at += host.size();
  }
  return {
      "/bin/sh", "-c", text + " \"$@\"", "--rsh", "/bin/sh", "-c", ":;" + login_command(script)};
}

Words srun_command(const Route& route, std::string_view script) {
  Words words{"srun",
              "--job-name=" + std::string(kAgentName),
              "--nodelist=" + route.host,
              "--nodes=1",
              "--ntasks=1",
              "--whole",       // Use all of the job's resources on the node,
              "--overlap",     // and share them with the job's other steps.
              "--unbuffered",  // Frames have no line endings.
              "--cpu-bind=none",
              "--mpi=none",
              "--export=ALL"};
  if (!route.step_gpus.empty()) words.push_back("--gpus=" + route.step_gpus);
  words.insert(words.end(), {"/bin/sh", "-c", std::string(script)});
  return words;
}

Environment srun_environment(const Environment& inherited) {
  Environment::Variables variables = inherited.variables();
  std::erase_if(variables, [](const auto& variable) {
    return stays_on_its_host(variable.first) ||
           std::ranges::any_of(kStepOptionPrefixes, [&](std::string_view prefix) {
             return variable.first.starts_with(prefix);
           });
  });
  return Environment(std::move(variables));
}

}  // namespace hvd::launcher
