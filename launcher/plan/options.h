// The launcher's options, whether they came from the command line or from a file.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/environment.h"
#include "launcher/plan/hosts.h"

namespace hvd::launcher {

enum class Mode : std::uint8_t {
  kRun,
  kHelp,
  kVersion,
  kCheckBuild,
  kCheckHosts,
  kDryRun,
  kPrintAddress,
  kPrintLibrary,
  kStatus
};

// Who starts the ranks. With kGloo, horovodrun does.
enum class Controller : std::uint8_t { kGloo, kMpi, kJsrun };

// The allocation that horovodrun runs in. kSlurmJob is a batch script or salloc, and kSlurmTask is
// a task of srun.
enum class Scheduler : std::uint8_t { kNone, kSlurmJob, kSlurmTask, kPbs, kLsf, kGridEngine };

// By host name, the options that give a Slurm step the job's whole share of that node.
using SrunOptions = std::map<std::string, std::vector<std::string>>;

enum class Binding : std::uint8_t { kNone, kCore, kNuma };

// How to start the agents of other hosts.
struct RemoteOptions {
  std::optional<int> ssh_port;
  std::string ssh_identity_file;
  std::string shell;          // --rsh: shell text, to which a host and a command are added.
  std::string agent_command;  // Shell text for other hosts. Empty: this executable's own path.
};

// For mpirun or jsrun.
struct MpiOptions {
  std::string arguments;          // Shell words.
  std::string binding_arguments;  // Shell words, in place of the default binding.
  bool use_tcp = false;
};

struct ElasticOptions {
  std::string discovery_script;  // Shell text.
  std::optional<int> min_count;
  std::optional<int> max_count;
  int slots_per_host = 1;
  std::optional<int> reset_limit;
  // Without it, a host is blacklisted for good.
  std::optional<std::pair<int, int>> cooldown_seconds;

  // The other elastic options have no effect unless one of these two is set.
  bool is_on() const { return min_count || !discovery_script.empty(); }
};

// For --status.
struct StatusOptions {
  std::optional<int> pid;
  std::string job;
  bool watches = false;
  bool as_json = false;
  bool with_stacks = false;
};

struct Options {
  Mode mode = Mode::kRun;
  Controller controller = Controller::kGloo;
  int process_count = 0;
  std::vector<Host> hosts;  // Empty: this host, with a slot for every process.
  Scheduler scheduler = Scheduler::kNone;
  std::vector<Host> allocated_hosts;  // The scheduler's hosts, even if the user named others.
  SrunOptions srun_options;
  bool verbose = false;
  bool timestamps = false;
  int stdin_rank = 0;
  std::string output_directory;

  std::string resume_directory;
  ElasticOptions elastic;
  StatusOptions status;
  RemoteOptions remote;
  std::optional<Binding> binding;                    // The default depends on OMP_PROC_BIND.
  std::optional<std::chrono::seconds> grace_period;  // See resolve_grace_periods().

  Environment::Variables exported;  // The variables that options set for the ranks.
  Environment::Variables assigned;  // NAME=value words before the command.
  std::vector<std::string> command;

  MpiOptions mpi;
  std::string hostfile;  // Where `hosts` came from, if from a file.

  std::vector<std::string> warnings;
};

}  // namespace hvd::launcher
