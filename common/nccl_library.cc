#include "common/nccl_library.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <filesystem>

namespace hvd {
namespace {

namespace fs = std::filesystem;

constexpr const char* kName = "libnccl.so.2";

NcclLibrary open_library(const std::string& name, int flags = 0) {
  void* handle = ::dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | flags);
  if (handle == nullptr) {
    const char* error = ::dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread.
    return {.refusal = error == nullptr ? "" : error};
  }
  NcclLibrary library{.handle = {handle, ::dlclose}};
  void* get_version = ::dlsym(handle, "ncclGetVersion");
  if (get_version == nullptr) return {.refusal = name + " is not NCCL"};
  reinterpret_cast<int (*)(int*)>(get_version)(&library.version);
  Dl_info place{};
  library.path = ::dladdr(get_version, &place) != 0 ? place.dli_fname : name;
  if (library.version >= NcclLibrary::kOldestVersion) return library;
  return {.refusal = fmt::format("{} is older than {}", library.describe(),
                                 describe_nccl_version(NcclLibrary::kOldestVersion))};
}

// Job scripts set these two variables for Horovod's build, so a path that does not exist is
// ignored.
std::vector<fs::path> list_candidates(const Environment& environment,
                                      const std::vector<std::string>& folders) {
  std::vector<fs::path> paths;
  if (const auto named = environment.text("HOROVOD_NCCL_LIB")) {
    paths.insert(paths.end(), {*named, fs::path(*named) / kName});
  }
  if (const auto home = environment.text("HOROVOD_NCCL_HOME")) {
    for (const char* folder : {"lib", "lib64"}) paths.push_back(fs::path(*home) / folder / kName);
  }
  for (const std::string& folder : folders) paths.push_back(fs::path(folder) / kName);
  std::erase_if(paths, [](const fs::path& path) {
    std::error_code unreadable;
    return !fs::is_regular_file(path, unreadable);
  });
  for (fs::path& path : paths) path = fs::absolute(path);
  paths.emplace_back(kName);
  return paths;
}

}  // namespace

NcclLibrary NcclLibrary::find(const Environment& environment,
                              const std::vector<std::string>& folders) {
  if (const auto forced = environment.text("HOROVOD_FORCE_NCCL")) return open_library(*forced);
  if (NcclLibrary loaded = open_library(kName, RTLD_NOLOAD)) return loaded;
  std::vector<std::string> refusals;
  for (const fs::path& path : list_candidates(environment, folders)) {
    NcclLibrary library = open_library(path);
    if (library) return library;
    refusals.push_back(library.refusal);
  }
  return {.refusal = fmt::format("{}", fmt::join(refusals, "; "))};
}

std::string NcclLibrary::describe() const {
  return handle ? fmt::format("{} at {}", describe_nccl_version(version), path) : refusal;
}

// Up to NCCL 2.8, the version code had one digit less.
std::string describe_nccl_version(int version) {
  const int major_unit = version < 10000 ? 1000 : 10000;
  return fmt::format("{}.{}.{}", version / major_unit, version % major_unit / 100, version % 100);
}

}  // namespace hvd
