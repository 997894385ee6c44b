#include "launcher/mpi/hand_over.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "launcher/mpi/installed_mpi.h"
#include "launcher/mpi/jsrun.h"
#include "launcher/mpi/mpirun.h"
#include "launcher/plan/allocation.h"
#include "launcher/plan/host_ranges.h"
#include "launcher/remote/commands.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/own_library.h"
#include "launcher/system/spawn.h"

namespace hvd::launcher {
namespace {

MpiVendor require_mpi() {
  const InstalledMpi mpi = find_mpi();
  if (mpi.vendor) return *mpi.vendor;
  throw Error(ErrorKind::kSystem,
              fmt::format("--mpi does not find an installed MPI: {}. Put mpirun on the PATH, or "
                          "drop --mpi, since the job needs none",
                          mpi.finding));
}

// This reads the local CPU, since LSF's launch nodes have the same processors as its compute nodes.
int threads_per_core() {
  std::string siblings;
  std::ifstream("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list") >> siblings;
  return siblings.empty() ? 1 : static_cast<int>(expand_ranges('[' + siblings + ']').size());
}

// Creates an anonymous file that stays open across exec, and so disappears when jsrun exits.
std::string lasting_file(std::string_view text) {
  Descriptor file = Descriptor::checked(::memfd_create("ranks", 0), "create jsrun's rank file");
  if (const int code = write_all(file.get(), text)) throw system_error("write a rank file", code);
  return fmt::format("/proc/{}/fd/{}", ::getpid(), file.release());
}

Invocation prepare(const Options& options) {
  Environment::Variables variables = Environment::current().variables();
  announce_own_library(variables);
  const Environment inherited(std::move(variables));
  if (options.controller == Controller::kMpi) return plan_mpirun(require_mpi(), options, inherited);
  if (options.scheduler != Scheduler::kLsf) {
    throw input_error(
        "--jsrun works only inside an LSF job, where LSB_JOBID and its hosts are set");
  }
  if (!options.mpi.binding_arguments.empty()) return plan_jsrun(options, inherited, "");
  const std::string ranks = jsrun_rank_file(place_ranks(options.hosts, options.process_count),
                                            lsf_cores(inherited, read_file), threads_per_core());
  return plan_jsrun(options, inherited, lasting_file(ranks));
}

}  // namespace

std::string describe_hand_over(const Options& options) {
  return quote_words(prepare(options).arguments);
}

void hand_over(const Options& options) {
  const Invocation run = prepare(options);
  if (!options.output_directory.empty()) {
    std::error_code error;
    std::filesystem::create_directories(options.output_directory, error);
    if (error) throw system_error("create " + options.output_directory, error.value());
  }
  if (options.verbose) {
    write_all(STDOUT_FILENO, fmt::format("horovodrun: running {}\n", quote_words(run.arguments)));
  }
  replace_this_process(run.arguments, run.environment);
}

}  // namespace hvd::launcher
