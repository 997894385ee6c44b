#include "launcher/cli/check_build.h"

#include <fmt/core.h>
#include <unistd.h>

#include "common/version.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/spawn.h"

namespace hvd::launcher {
namespace {

namespace fs = std::filesystem;

// Prints a line for each part that it finds. An editable install spreads a package over folders.
constexpr std::string_view kProbe = R"(
import os, sys
sys.path = [folder for folder in sys.path if folder]
from importlib.util import find_spec

def package(name):
    spec = find_spec(name)
    return spec if spec and spec.origin else None

horovod = package("horovod")
folders = horovod and horovod.submodule_search_locations or []

def ours(path):
    return any(os.path.isfile(os.path.join(folder, path)) for folder in folders)

for name in "tensorflow", "torch", "mxnet":
    if ours(name + "/__init__.py") and package(name):
        print("found:" + name)
if ours("libhvd.so.1"):
    print("found:library")
)";

// A virtual environment keeps Python beside its scripts; `pip install --user` does not.
std::string python_for(const fs::path& executable) {
  for (const char* name : {"python3", "python"}) {
    const fs::path neighbour = executable.parent_path() / name;
    if (::access(neighbour.c_str(), X_OK) == 0) return neighbour;
  }
  return "python3";
}

std::string run_probe(const std::string& python) {
  const Descriptor nothing = open_null_device();
  Pipe output = Pipe::open();
  try {
    const pid_t child =
        spawn({.program = python,
               .arguments = {python, "-c", std::string(kProbe)},
               .environment = Environment::current(),
               .standard_descriptors = {nothing.get(), output.writer.get(), STDERR_FILENO},
               .dies_with_parent = true});
    output.writer.close();
    std::string findings = read_to_end(output.reader);
    const ExitStatus status = wait_for(child);
    if (status.is_success()) return findings;
    throw Error(ErrorKind::kSystem,
                fmt::format("cannot check what is installed: {} {}", python, status.describe()));
  } catch (const StartError&) {
    return {};  // The C library is of use without any Python.
  }
}

bool has_plain_library(const fs::path& executable) {
  const fs::path prefix = executable.parent_path().parent_path();
  std::error_code unreadable;
  return fs::is_regular_file(prefix / "lib/libhvd.so.1", unreadable) ||
         fs::is_regular_file(prefix / "lib64/libhvd.so.1", unreadable);
}

std::string box(bool ticked, std::string_view label) {
  return fmt::format("\n    [{}] {}", ticked ? 'X' : ' ', label);
}

}  // namespace

Installation inspect_installation(const fs::path& executable) {
  const std::string findings = run_probe(python_for(executable));
  const auto found = [&](std::string_view part) {
    return findings.find(fmt::format("found:{}\n", part)) != std::string::npos;
  };
  return {.tensorflow = found("tensorflow"),
          .pytorch = found("torch"),
          .mxnet = found("mxnet"),
          .library = found("library") || has_plain_library(executable)};
}

std::string build_report(const Installation& installation) {
  std::string report = fmt::format("Horovod v{}:", version());
  report += "\n\nAvailable Frameworks:";
  report += box(installation.tensorflow, "TensorFlow");
  report += box(installation.pytorch, "PyTorch");
  report += box(installation.mxnet, "MXNet");
  report += "\n\nAvailable Controllers:";
  report += box(false, "MPI");
  report += box(installation.library, "Gloo");
  report += "\n\nAvailable Tensor Operations:";
  for (const char* absent : {"NCCL", "DDL", "CCL", "MPI"}) report += box(false, absent);
  return report + box(installation.library, "Gloo") + "    \n";
}

}  // namespace hvd::launcher
