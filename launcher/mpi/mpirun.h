// Builds the command line for each kind of mpirun.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/environment.h"
#include "launcher/plan/options.h"

namespace hvd::launcher {

// The command line and environment of mpirun or jsrun.

struct Invocation {
  std::vector<std::string> arguments;  // Starting with the program.
  Environment environment;

  void add(const std::vector<std::string>& words) {
    arguments.insert(arguments.end(), words.begin(), words.end());
  }
};

// The user's environment, without the variables that would make a rank join an outer job.
Environment foreign_environment(const Options& options, const Environment& inherited);

// Splits and expands the value of `option` as a shell would, but runs no command.
std::vector<std::string> split_shell_words(std::string_view option, const std::string& text);

// kOpenMpi4 also stands for older versions, and kOpenMpi for those from 5 on.
enum class MpiVendor : std::uint8_t { kOpenMpi4, kOpenMpi, kSpectrum, kMpich, kIntel };

// `version` is the output of mpirun --version.
std::optional<MpiVendor> recognise_mpi(std::string_view version);

// Variables are forwarded by name, so their values never appear in the arguments.
Invocation plan_mpirun(MpiVendor vendor, const Options& options, const Environment& inherited);

// Identifies the mpirun on the PATH.

struct InstalledMpi {
  std::optional<MpiVendor> vendor;  // Set if --mpi can work.
  std::string finding;
};

InstalledMpi find_mpi();

}  // namespace hvd::launcher
