#include "launcher/pmi/pmix_library.h"

#include <filesystem>
#include <sstream>
#include <vector>

#include "launcher/system/descriptors.h"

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

}  // namespace hvd::launcher
