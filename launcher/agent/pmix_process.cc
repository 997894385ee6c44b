#include "launcher/agent/pmix_process.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <random>
#include <sstream>
#include <tuple>
#include <utility>
#include <vector>

#include "launcher/agent/pmix_server.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/process.h"
#include "net/endpoint.h"

namespace hvd::launcher {
namespace {

namespace fs = std::filesystem;

constexpr const char* kName = "libpmix.so.2";

std::vector<fs::path> split_path(const Environment& environment, std::string_view variable) {
  std::vector<fs::path> folders;
  std::istringstream list(environment.text(variable).value_or(""));
  for (std::string folder; std::getline(list, folder, ':');) {
    if (!folder.empty()) folders.emplace_back(folder);
  }
  return folders;
}

}  // namespace

std::string find_pmix_library(const Environment& environment) {
  if (const auto named = environment.text("HOROVOD_PMIX_LIB")) return *named;
  std::error_code unreadable;
  std::vector<fs::path> folders = split_path(environment, "LD_LIBRARY_PATH");
  // These are the folders that conda and the Open MPI wheel install it in.
  const fs::path prefix =
      fs::read_symlink("/proc/self/exe", unreadable).parent_path().parent_path();
  folders.insert(folders.end(), {prefix / "lib", prefix / "lib" / "openmpi"});
  for (const fs::path& folder : folders) {
    if (fs::exists(folder / kName, unreadable)) return folder / kName;
  }
  const bool is_installed =
      read_file_or_nothing("/etc/ld.so.cache").find(kName) != std::string::npos;
  return is_installed ? kName : "";
}

namespace {

constexpr int kCleanUpMilliseconds = 1000;

}  // namespace

// A TMPDIR that came from the launcher's host may not exist on this one.
std::string PmixProcess::choose_directory(const Environment& environment) {
  std::string parent = environment.text("TMPDIR").value_or("/tmp");
  if (::access(parent.c_str(), W_OK | X_OK) != 0) parent = "/tmp";
  std::random_device random;
  return fmt::format("{}/hvd-pmix-{:08x}{:08x}", parent, random(), random());
}

PmixProcess::PmixProcess(EventLoop& loop, const std::string& library, std::string directory,
                         Environment environment, const MpiWorld& world, const HostLayout& host,
                         const std::function<void(const Report&)>& on_report)
    : directory_(std::move(directory)) {
  Descriptor theirs;
  std::tie(socket_, theirs) = open_socket_pair();
  const Descriptor nowhere = open_null_device();
  if (::mkdir(directory_.c_str(), S_IRWXU) != 0) throw system_error("create " + directory_);
  // The ranks' environment already names these two components, so the server must use them.
  environment.set("PMIX_MCA_gds", "hash");
  environment.set("PMIX_MCA_psec", "native");
  spawn({.program = "/proc/self/exe",
         .arguments = {kPmixProcessName, std::string(kPmixArgument), library, directory_},
         .environment = std::move(environment),
         .standard_descriptors = {theirs.get(), nowhere.get(), nowhere.get()},
         .dies_with_parent = true,
         // Ranks that a scheduler has signalled still need the server in order to exit cleanly.
         .ignored_signals = {SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}});
  channel_ = std::make_unique<Channel>(
      loop.context(), socket_.duplicate(), kMaxAgentFrame,
      Channel::Handlers{
          .on_frame = [on_report](std::string_view frame) { on_report(decode_report(frame)); },
          .on_close =
              [on_report, library](const std::string& /*reason*/) {
                on_report(report::Ready{.error = "the process that ran " + library + " has died"});
              }});
  send(order::Start{.host = host, .mpi_world = world});
}

PmixProcess::~PmixProcess() {
  channel_.reset();
  ::shutdown(socket_.get(), SHUT_WR);
  pollfd end{.fd = socket_.get(), .events = POLLRDHUP};
  ::poll(&end, 1, kCleanUpMilliseconds);
  std::error_code ignored;
  std::filesystem::remove_all(directory_, ignored);
}

}  // namespace hvd::launcher
