#include "launcher/mpi/mpirun.h"

#include <fmt/core.h>
#include <fmt/format.h>
#include <wordexp.h>

#include <algorithm>

#include "common/scope_exit.h"
#include "common/variables.h"
#include "launcher/plan/layout.h"
#include "launcher/plan/program.h"
#include "launcher/system/process.h"
#include "launcher/system/text.h"

namespace hvd::launcher {

Environment foreign_environment(const Options& options, const Environment& inherited) {
  using namespace variables;
  Environment environment = inherited;
  for (const std::string_view name : std::initializer_list<std::string_view>{
           kRank, kSize, kHostname, kRendezvousAddress, kRendezvousPort, kSecret,
           "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE", "HOROVOD_CROSS_RANK", "HOROVOD_CROSS_SIZE",
           "APPTAINERENV_HOROVOD_SIZE", "SINGULARITYENV_HOROVOD_SIZE", "TORCHELASTIC_RUN_ID",
           "RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}) {
    environment.unset(name);
  }
  environment.set("PYTHONUNBUFFERED", "1");
  for (const auto& [name, value] : options.exported) environment.set(name, value);
  for (const auto& [name, value] : options.assigned) environment.set(name, value);
  return environment;
}

std::vector<std::string> split_shell_words(std::string_view option, const std::string& text) {
  wordexp_t words{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the launcher has one thread when it hands over.
  if (::wordexp(text.c_str(), &words, WRDE_NOCMD) != 0) {
    throw input_error(
        fmt::format("cannot split {}={} into words: close every quote, and put any of |&;<>(){{}}` "
                    "inside single quotes",
                    option, excerpt(text)));
  }
  const ScopeExit release([&] { ::wordfree(&words); });
  return {words.we_wordv, words.we_wordv + words.we_wordc};
}

namespace {

// mpirun reads the command's words too, and has no way to quote them.
void check_command(const Words& command) {
  if (std::ranges::find(command, ":") != command.end()) {
    throw input_error(
        "mpirun would take ':' in the command for the start of another program; "
        "put the command in a script, or use --gloo");
  }
  if (command.front().starts_with('-')) {
    throw input_error(
        fmt::format("mpirun would take the command {} for an option; write ./ "
                    "before it",
                    excerpt(command.front())));
  }
}

std::string host_list(const Layout& layout, bool with_counts) {
  Words entries;
  for (const HostLayout& host : layout) {
    if (host.name.find(':') != std::string::npos) {
      throw input_error(
          fmt::format("mpirun cannot read the address {}; name the host, or use "
                      "--gloo",
                      host.name));
    }
    entries.push_back(with_counts ? fmt::format("{}:{}", host.name, host.ranks.size()) : host.name);
  }
  return fmt::format("{}", fmt::join(entries, ","));
}

// mpirun takes the ssh arguments as one string, which it splits at blanks.
std::string ssh_arguments(const RemoteOptions& remote, const Layout& layout) {
  const std::string& user = layout.front().user;
  if (std::ranges::any_of(layout, [&](const HostLayout& host) { return host.user != user; })) {
    throw input_error("mpirun logs in to all hosts as one user; set User in ~/.ssh/config instead");
  }
  const std::string& key = remote.ssh_identity_file;
  if (!key.empty() && quote_word(key) != key) {
    throw input_error(
        fmt::format("mpirun cannot pass the path {} to ssh unchanged; set "
                    "IdentityFile in ~/.ssh/config instead",
                    excerpt(key)));
  }
  Words words;
  if (remote.ssh_port) words.push_back(fmt::format("-p {}", *remote.ssh_port));
  if (!key.empty()) words.push_back("-i " + key);
  if (!user.empty()) words.push_back("-l " + user);
  return fmt::format("{}", fmt::join(words, " "));
}

bool has_hydra(MpiVendor vendor) {
  return vendor == MpiVendor::kMpich || vendor == MpiVendor::kIntel;
}

Words binding_arguments(const Options& options, MpiVendor vendor) {
  if (!options.mpi.binding_arguments.empty()) {
    return split_shell_words("--binding-args", options.mpi.binding_arguments);
  }
  // Open MPI 5 takes these options only with two dashes.
  const bool is_hydra = has_hydra(vendor);
  const std::string bind = is_hydra ? "-bind-to" : "--bind-to";
  const std::string map = is_hydra ? "-map-by" : "--map-by";
  if (options.binding == Binding::kCore)
    return is_hydra ? Words{bind, "core"} : Words{bind, "core", map, "slot"};
  if (options.binding == Binding::kNuma) {
    // With --oversubscribe, Open MPI 5 keeps to each host's count of ranks only if it maps by slot.
    const bool must_map_by_slot =
        vendor == MpiVendor::kOpenMpi && options.scheduler != Scheduler::kNone;
    return {bind, "numa", map, must_map_by_slot ? "slot" : "numa"};
  }
  if (!options.binding && vendor == MpiVendor::kIntel) return {};
  if (!options.binding && vendor == MpiVendor::kSpectrum) {
    return {bind, "socket", map, "socket", "--rank-by", "core"};
  }
  return is_hydra ? Words{bind, "none"} : Words{bind, "none", map, "slot"};
}

Words output_arguments(const std::string& directory, MpiVendor vendor) {
  if (vendor != MpiVendor::kOpenMpi) return {"--output-filename", directory};
  if (directory.find_first_of(",:") == std::string::npos) {
    return {"--output", "dir=" + directory};
  }
  throw input_error(fmt::format(
      "Open MPI 5 cannot write to {}; choose a directory without ',' and ':'", excerpt(directory)));
}

void add_open_mpi(MpiVendor vendor, const Options& options, const Layout& layout,
                  const Words& extra, Invocation& run) {
  constexpr std::size_t kLargeCluster = 64;
  // Open MPI rejects a parameter that is given twice, so skip ours if the user has set it.
  const auto set_parameter = [&](const std::string& name, const std::string& value) {
    if (!value.empty() && std::ranges::find(extra, name) == extra.end()) {
      run.add({"--mca", name, value});
    }
  };
  const auto set_default = [&](const std::string& name, const std::string& value) {
    if (!run.environment.text("OMPI_MCA_" + name)) set_parameter(name, value);
  };
  run.add({"--allow-run-as-root", "--tag-output", "-np", std::to_string(options.process_count),
           "-H", host_list(layout, /*with_counts=*/true)});
  // Open MPI counts a scheduler's tasks as slots, and we may start more ranks.
  if (options.scheduler != Scheduler::kNone) run.add({"--oversubscribe"});
  run.add(binding_arguments(options, vendor));
  if (vendor != MpiVendor::kSpectrum) {
    set_default("pml", "ob1");
    set_default("btl", "^openib");
  } else if (options.mpi.use_tcp) {
    run.add({"-tcp"});
  }
  if (layout.size() >= kLargeCluster) {
    set_default("plm_rsh_no_tree_spawn", "true");
    set_default("plm_rsh_num_concurrent", std::to_string(layout.size()));
  }
  if (options.timestamps) run.add({"--timestamp-output"});
  if (options.stdin_rank != 0) run.add({"--stdin", std::to_string(options.stdin_rank)});
  set_parameter("plm_rsh_agent", options.remote.shell);
  set_parameter("plm_rsh_args", ssh_arguments(options.remote, layout));
  set_parameter("btl_tcp_if_include",
                Environment(options.exported).text(variables::kInterfaces).value_or(""));
  if (!options.output_directory.empty())
    run.add(output_arguments(options.output_directory, vendor));
  for (const auto& [name, value] : run.environment.variables()) {
    if (!stays_on_its_host(name) || options.assigned.contains(name)) run.add({"-x", name});
  }
}

// Intel's mpirun takes one count for all hosts.
std::string ranks_per_host(const Layout& layout) {
  const std::size_t count = layout.front().ranks.size();
  const auto is_full = [&](const HostLayout& host) { return host.ranks.size() == count; };
  if (std::all_of(layout.begin(), layout.end() - 1, is_full) &&
      layout.back().ranks.size() <= count) {
    return std::to_string(count);
  }
  throw input_error("Intel MPI needs the same slots on every host; even them out, or use --gloo");
}

// Hydra forwards the whole environment by default.
void add_hydra(MpiVendor vendor, const Options& options, const Layout& layout, Invocation& run) {
  if (options.stdin_rank != 0) {
    throw input_error("with --mpi, --stdin needs Open MPI; drop --mpi, since the job needs none");
  }
  const std::string ssh = ssh_arguments(options.remote, layout);
  const std::string& shell = options.remote.shell;
  run.add({"-l", "-np", std::to_string(options.process_count)});
  if (vendor == MpiVendor::kIntel) {
    run.add({"-ppn", ranks_per_host(layout), "-hosts", host_list(layout, /*with_counts=*/false)});
    if (!ssh.empty()) run.add({"-bootstrap=ssh", "-bootstrap-exec-args", ssh});
    if (!shell.empty()) run.add({"-bootstrap=rsh", "-bootstrap-exec", shell});
  } else {
    run.add({"-hosts", host_list(layout, /*with_counts=*/true)});
    if (!ssh.empty() || !shell.empty()) run.add({"-launcher", shell.empty() ? "ssh" : "rsh"});
    if (!shell.empty()) run.add({"-launcher-exec", shell});
    if (!ssh.empty()) run.environment.set("HYDRA_LAUNCHER_EXTRA_ARGS", ssh);
  }
  run.add(binding_arguments(options, vendor));
  if (const std::string& directory = options.output_directory; !directory.empty()) {
    std::string pattern;
    for (const char letter : directory) pattern.append(letter == '%' ? 2 : 1, letter);
    run.add({"-outfile-pattern", pattern + "/rank.%r.stdout", "-errfile-pattern",
             pattern + "/rank.%r.stderr"});
  }
}

}  // namespace

// Check Intel's and IBM's first: they are based on the other two, and may mention them.
std::optional<MpiVendor> recognise_mpi(std::string_view version) {
  const auto says = [&](std::string_view mark) { return version.find(mark) != std::string::npos; };
  if (says("IBM Spectrum MPI")) return MpiVendor::kSpectrum;
  if (says("Intel(R) MPI")) return MpiVendor::kIntel;
  for (const char* old :
       {"OpenRTE", "(Open MPI) 1.", "(Open MPI) 2.", "(Open MPI) 3.", "(Open MPI) 4."}) {
    if (says(old)) return MpiVendor::kOpenMpi4;
  }
  if (says("Open MPI")) return MpiVendor::kOpenMpi;
  if (says("MPICH") || says("HYDRA")) return MpiVendor::kMpich;
  return std::nullopt;
}

Invocation plan_mpirun(MpiVendor vendor, const Options& options, const Environment& inherited) {
  check_command(options.command);
  const Layout layout = place_ranks(options.hosts, options.process_count);
  const Words extra = split_shell_words("--mpi-args", options.mpi.arguments);
  Invocation run{{"mpirun"}, foreign_environment(options, inherited)};
  if (has_hydra(vendor)) {
    add_hydra(vendor, options, layout, run);
  } else {
    add_open_mpi(vendor, options, layout, extra, run);
  }
  run.add(extra);
  run.add(options.command);
  return run;
}

InstalledMpi find_mpi() {
  try {
    const std::string version = capture({"mpirun", "--version"}).output;
    const auto vendor = recognise_mpi(version);
    return {vendor,
            fmt::format("mpirun --version says {}{}", excerpt(trim_blanks(version)),
                        vendor ? "" : ", which is not Open MPI, Spectrum MPI, MPICH or Intel MPI")};
  } catch (const StartError& error) {
    return {.finding = error.what()};
  }
}

}  // namespace hvd::launcher
