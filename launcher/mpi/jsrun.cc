#include "launcher/mpi/jsrun.h"

#include <fmt/core.h>

#include <algorithm>

#include "launcher/plan/input_text.h"

namespace hvd::launcher {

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

Invocation plan_jsrun(const Options& options, const Environment& inherited,
                      const std::string& rank_file_path) {
  if (options.command.front().starts_with('-')) {
    throw input_error(
        fmt::format("jsrun would take the command {} for an option; write ./ "
                    "before it",
                    excerpt(options.command.front())));
  }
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

}  // namespace hvd::launcher
