// Finds and opens NCCL, for the runtime and for --check-build. It needs no GPU.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/environment.h"

namespace hvd {

struct NcclLibrary {
  static constexpr int kOldestVersion = 21000;

  // Prefers a copy that is already loaded, since two copies in one process waste memory and may
  // clash. Then searches the folders that variables name, `folders`, and the loader's own path.
  static NcclLibrary find(const Environment& environment, const std::vector<std::string>& folders);

  explicit operator bool() const { return handle != nullptr; }
  // "2.16.5 at /usr/lib/libnccl.so.2", or why there is none.
  std::string describe() const;

  std::shared_ptr<void> handle;  // From dlopen.
  int version = 0;
  std::string path;
  std::string refusal;
};

// "2.16.5"
std::string describe_nccl_version(int version);

}  // namespace hvd
