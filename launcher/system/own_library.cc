#include "launcher/system/own_library.h"

#include <sys/stat.h>

#include <ctime>
#include <string_view>
#include <utility>
#include <vector>

namespace hvd::launcher {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kVariable = "HOROVOD_LIBRARY";

std::vector<fs::path> library_folders(const fs::path& prefix) {
  std::vector<fs::path> folders;
  for (const char* name : {"lib", "lib64"}) {
    folders.push_back(prefix / name);
    std::error_code error;
    for (fs::directory_iterator entry(prefix / name, error); !error && entry != end(entry);
         entry.increment(error)) {
      const std::string child = entry->path().filename();
      if (child.ends_with("-linux-gnu")) folders.push_back(entry->path());
      if (!child.starts_with("python3")) continue;
      folders.push_back(entry->path() / "site-packages/horovod");
      folders.push_back(entry->path() / "dist-packages/horovod");
    }
  }
  return folders;
}

}  // namespace

// Installs for several Pythons share one bin/horovodrun, which belongs to the latest. So pick the
// library with the latest ctime; installers can set the mtime to anything.
std::string find_library_beside(const fs::path& executable) {
  std::string latest;
  std::pair<std::time_t, long> latest_change;
  for (const fs::path& folder : library_folders(executable.parent_path().parent_path())) {
    const fs::path path = folder / "libhvd.so.1";
    struct stat file{};
    if (::stat(path.c_str(), &file) != 0 || !S_ISREG(file.st_mode)) continue;
    const std::pair change(file.st_ctim.tv_sec, file.st_ctim.tv_nsec);
    if (!latest.empty() && change <= latest_change) continue;
    latest = path;
    latest_change = change;
  }
  return latest;
}

std::string find_own_library() {
  std::error_code unreadable;
  const fs::path executable = fs::read_symlink("/proc/self/exe", unreadable);
  return unreadable ? "" : find_library_beside(executable);
}

void announce_own_library(Environment::Variables& variables) {
  const auto given = variables.find(kVariable);
  if (given != variables.end() && !given->second.empty()) return;
  std::string path = find_own_library();
  if (!path.empty()) variables[std::string(kVariable)] = std::move(path);
}

}  // namespace hvd::launcher
