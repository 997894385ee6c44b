#include "launcher/remote/commands.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <span>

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

constexpr std::string_view kFurtherVariables = "HOROVOD_RSH_VARIABLES";
// What any program needs to run as this user. A name that ends in * is a prefix.
constexpr auto kBasicVariables = std::to_array<std::string_view>(
    {"PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_*", "TMPDIR"});
constexpr auto kSrunVariables =
    std::to_array<std::string_view>({"SLURM_*", "SRUN_*", "_SLURM_SPANK_OPTION_*"});
// By these the schedulers' remote shells find their job, and wrappers of ssh and kubectl their
// keys.
constexpr auto kRemoteShellVariables = std::to_array<std::string_view>(
    {"SLURM_*", "PBS_*", "LSB_*", "LSF*", "LS_*", "__LSF_*", "EGO_*", "SGE_*", "JOB_ID", "FLUX_URI",
     "OAR_*", "SSH_AUTH_SOCK", "KRB5CCNAME", "KRB5_CONFIG", "KUBECONFIG", "KUBERNETES_SERVICE_*",
     "XDG_RUNTIME_DIR"});
// These match the lists above, but hold a token, or the values of any variables.
constexpr auto kPrivateVariables =
    std::to_array<std::string_view>({"SLURM_JWT", "SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV"});
// These send nothing in the clear, and may need any variable to log in.
constexpr auto kEncryptingShells =
    std::to_array<std::string_view>({"ssh", "kubectl", "kubexec.sh"});

bool is_listed(std::string_view name, const auto& patterns) {
  return std::ranges::any_of(patterns, [name](std::string_view pattern) {
    return pattern.ends_with('*') ? name.starts_with(pattern.substr(0, pattern.size() - 1))
                                  : name == pattern;
  });
}

Environment::Variables minimal_variables(const Environment& inherited,
                                         std::span<const std::string_view> needed) {
  const Words further = split_list(inherited.text(kFurtherVariables).value_or(""));
  Environment::Variables variables = inherited.variables();
  std::erase_if(variables, [&](const auto& variable) {
    const std::string& name = variable.first;
    const bool is_needed = is_listed(name, kBasicVariables) || is_listed(name, needed);
    return !(is_needed && !is_listed(name, kPrivateVariables)) && !is_listed(name, further);
  });
  return variables;
}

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

// No ControlMaster, since killing ours would close the user's other sessions. No port forwarding,
// since the ports would clash from the second host on.
Words ssh_login_command(const Route& route, std::string_view settings, Clock::duration time_left,
                        std::string_view script) {
  Words options{"-T",
                "-x",
                "-oBatchMode=yes",
                "-oControlMaster=no",
                "-oClearAllForwardings=yes",
                "-oRemoteCommand=none"};
  if (settings.find("\nstricthostkeychecking ask\n") != std::string_view::npos) {
    options.emplace_back("-oStrictHostKeyChecking=accept-new");
  }
  // An address that drops packets must leave time for the host's next one.
  if (settings.find("\nconnecttimeout none\n") != std::string_view::npos) {
    options.push_back(fmt::format("-oConnectTimeout={}",
                                  std::chrono::ceil<std::chrono::seconds>(time_left / 2).count()));
  }
  Words words = ssh_command(route, options);
  words.push_back(login_command(script));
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

Environment remote_shell_environment(const Route& route, const Environment& inherited) {
  const std::string& text = route.remote.shell;
  const std::string program = std::filesystem::path(text.substr(0, text.find(' '))).filename();
  if (is_simple_command(text) && is_listed(program, kEncryptingShells)) return inherited;
  return Environment(minimal_variables(inherited, kRemoteShellVariables));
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
  words.insert(words.end(), route.srun_options.begin(), route.srun_options.end());
  words.insert(words.end(), {"/bin/sh", "-c", std::string(script)});
  return words;
}

bool reword_refused_gpu_request(Route& route, std::string_view output) {
  constexpr std::string_view kGres = "--gres=gpu:";
  if (output.find("Invalid generic resource") == std::string_view::npos) return false;
  for (std::string& option : route.srun_options) {
    if (!option.starts_with(kGres)) continue;
    option.replace(0, kGres.size(), "--gpus=");
    return true;
  }
  return false;
}

Environment srun_environment(const Environment& inherited) {
  Environment::Variables variables = minimal_variables(inherited, kSrunVariables);
  std::erase_if(variables, [](const auto& variable) {
    return stays_on_its_host(variable.first) ||
           std::ranges::any_of(kStepOptionPrefixes, [&](std::string_view prefix) {
             return variable.first.starts_with(prefix);
           });
  });
  return Environment(std::move(variables));
}

}  // namespace hvd::launcher
