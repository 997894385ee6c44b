// The report of --check-build, from what is installed around this executable.
#pragma once

#include <filesystem>
#include <string>

namespace hvd::launcher {

struct Installation {
  // Each means that both the framework and our module for it are there.
  bool tensorflow = false;
  bool pytorch = false;
  bool mxnet = false;
  // libhvd.so, which has Gloo built in.
  bool library = false;
};

// Asks the Python that `executable` was installed for. No framework is imported.
Installation inspect_installation(const std::filesystem::path& executable);

// Scripts search this text, so its layout is Horovod's, down to the blanks at the end.
std::string build_report(const Installation& installation);

}  // namespace hvd::launcher
