#include "launcher/mpi/hand_over.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "launcher/mpi/mpirun.h"
#include "launcher/plan/allocation.h"
#include "launcher/plan/hosts.h"
#include "launcher/plan/layout.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/own_library.h"
#include "launcher/system/process.h"
#include "launcher/system/text.h"

namespace hvd::launcher {
namespace {

// ---- Builds the command line and the rank file for LSF's jsrun.

// Returns an explicit resource file (ERF) that splits each host's cores evenly among its ranks.
// `cores` counts cores in its slots, while jsrun counts hardware threads.
std::string jsrun_rank_file(const Layout& layout, const std::vector<Host>& cores,
                            int threads_per_core) {
  std::string text = "overlapping_rs: allow\noversubscribe_cpu: allow\ncpu_index_using: logical\n";
  for (const HostLayout& host : layout) {
    const auto allocated = std::ranges::find(cores, host.name, &Host::name);
    if (allocated == cores.end()) {
      throw input_error(fmt::format("jsrun cannot use {}: LSF did not allocate it", host.name));
    }
    const int share = std::max(1, allocated->slots / static_cast<int>(host.ranks.size()));
    for (const Placement& place : host.ranks) {
      const int first = place.local_rank * share % allocated->slots * threads_per_core;
      text += fmt::format("rank: {}: {{ hostname: {}; cpu: {{{}-{}}}; gpu: *; mem: * }}\n",
                          place.rank, host.name, first, first + (share * threads_per_core) - 1);
    }
  }
  return text;
}

// With --binding-args, the rank file is not used.
Invocation plan_jsrun(const Options& options, const Environment& inherited,
                      const std::string& rank_file_path) {
  if (options.command.front().starts_with('-')) {
    throw input_error(
        fmt::format("jsrun would take the command {} for an option; write ./ "
                    "before it",
                    excerpt(options.command.front())));
  }
  if (options.stdin_rank != 0) throw input_error("--stdin does not go with --jsrun; drop --jsrun");
  Invocation run{{"jsrun"}, foreign_environment(options, inherited)};
  if (options.mpi.binding_arguments.empty()) {
    run.add({"--erf_input", rank_file_path});
  } else {
    run.add(split_shell_words("--binding-args", options.mpi.binding_arguments));
  }
  if (const std::string& directory = options.output_directory; !directory.empty()) {
    run.add({"--stdio_stderr", directory + "/stderr", "--stdio_stdout", directory + "/stdout"});
  }
  std::string smpi = options.mpi.arguments;
  if (options.mpi.use_tcp) smpi += smpi.empty() ? "-tcp" : " -tcp";
  if (!smpi.empty()) run.add({"--smpiargs", smpi});
  run.add(options.command);
  return run;
}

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
