// --check-build: finds the installed frameworks and libraries, and reports on them.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/nccl_library.h"
#include "launcher/mpi/mpirun.h"

namespace hvd::launcher {

// What is installed around this executable.

struct Framework {
  std::string label;   // "PyTorch"
  std::string module;  // "torch"
  bool is_usable = false;
  std::string finding;  // Its path and version, or why it is not usable.
  bool has_wrong_version = false;
};

struct Installation {
  std::filesystem::path executable;
  std::string python;          // The command that runs it.
  std::string python_finding;  // Its version and path. Empty if there is none.
  std::string package;         // The folder of `horovod`. Empty if there is none.
  std::string library;         // libhvd.so, which has Gloo built in. Empty if there is none.
  std::vector<Framework> frameworks;
  InstalledMpi mpi;
  NcclLibrary nccl;
};

// Asks the Python that `executable` was installed for, without importing any framework. A framework
// is usable if a supported version and our module for it are both installed.
Installation inspect_installation(const std::filesystem::path& executable);

// Runs an allreduce on two ranks in each usable framework, and records the outcome.
void try_frameworks(Installation& installation);

// Scripts parse this text, so it keeps Horovod's layout, including the trailing blanks.
std::string build_report(const Installation& installation);

// Versions, paths, and the reason for each empty box. With --verbose, it goes before the report.
std::string build_details(const Installation& installation);

}  // namespace hvd::launcher
