#include "launcher/cli/check_build.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdint>

#include "common/version.h"
#include "launcher/system/own_library.h"
#include "launcher/system/process.h"
#include "launcher/system/text.h"

namespace hvd::launcher {
namespace {

namespace fs = std::filesystem;

// Prints a line for each part that it finds. An editable install spreads a package over folders.
constexpr std::string_view kProbe = R"python(
import os, re, sys
sys.path = [folder for folder in sys.path if folder]
from importlib.util import find_spec

def origin(name):
    spec = find_spec(name)
    return spec and spec.origin

def ours(path):
    folders = origin("horovod") and find_spec("horovod").submodule_search_locations or []
    return next(filter(os.path.isfile, (os.path.join(f, path) for f in folders)), None)

def version_in(path):
    try:
        with open(path, errors="replace") as file:
            match = re.search(r"""(?m)^__version__\b[^=]*= *['"]([^'"]+)""", file.read())
    except OSError:
        return None
    return match and match[1]

def version_beside(folder, distributions):
    pattern = r"(?i)(?:%s)-(\d[^-]*)(-py[\d.]+)?\.(dist|egg)-info" % distributions
    parent = os.path.dirname(folder)
    names = sorted(os.listdir(parent)) if os.path.isdir(parent) else []
    return next((match[1] for match in (re.fullmatch(pattern, n) for n in names) if match), None)

VERSIONS = {
    "tensorflow": lambda folder: version_beside(
        folder, r"(?:intel_)?(?:tensorflow|tf_nightly)(?:_cpu|_cpu_aws|_gpu|_rocm|_aarch64)?"
    ),
    "torch": lambda folder: version_in(folder + "/version.py"),
    "mxnet": lambda folder: version_in(folder + "/libinfo.py"),
    "numpy": lambda folder: version_beside(folder, "numpy"),
}

def report(part, value):
    if value:
        sys.stdout.buffer.write(os.fsencode("\nfound:%s=%s\n" % (part, value)))

report("python", "%s at %s" % (sys.version.split()[0], sys.executable))
report("horovod", os.path.dirname(origin("horovod") or ""))
report("library", ours("libhvd.so.1"))
report("nccl", ":".join(os.path.join(f, "nvidia/nccl/lib") for f in sys.path))
for name, read_version in VERSIONS.items():
    folder = os.path.dirname(origin(name) or "")
    report(name, folder)
    report(name + ".version", folder and read_version(folder))
    report("horovod." + name, ours(name + "/__init__.py"))
)python";

// Runs one allreduce in a framework. The alarm ends an import that hangs.
constexpr std::string_view kTrial = R"(
import importlib, signal, sys
signal.alarm(300)
sys.path = [folder for folder in sys.path if folder]
name = sys.argv[1]
try:
    framework = importlib.import_module(name)
    hvd = importlib.import_module("horovod." + name)
    hvd.init()
    values = [hvd.rank() + 1.0]
    if name == "mxnet":
        total = float(hvd.allreduce(framework.nd.array(values), op=hvd.Sum).asscalar())
    else:
        tensor = framework.tensor if name == "torch" else framework.constant
        total = float(hvd.allreduce(tensor(values), op=hvd.Sum)[0])
    if total != 3:
        raise ArithmeticError("the sum of 1 and 2 came out as %s" % total)
except BaseException as error:
    print("found:error=%s: %s" % (type(error).__name__, " ".join(str(error).split())))
    sys.exit(1)
print("found:version=%s" % framework.__version__)
)";

// Empty if the part was not found.
std::string found(std::string_view output, std::string_view part) {
  const std::string mark = fmt::format("found:{}=", part);
  const std::size_t at = output.find(mark);
  if (at == std::string_view::npos) return {};
  output.remove_prefix(at + mark.size());
  return std::string(output.substr(0, output.find('\n')));
}

std::string_view last_line(std::string_view output) {
  return split_at(trim_blanks(output), '\n').back();
}

// A virtual environment keeps Python beside its scripts; `pip install --user` does not.
std::string python_for(const fs::path& executable) {
  for (const char* name : {"python3", "python"}) {
    const fs::path neighbour = executable.parent_path() / name;
    if (::access(neighbour.c_str(), X_OK) == 0) return neighbour;
  }
  return "python3";
}

std::string run_probe(const std::string& python) {
  try {
    const Captured probe = capture({python, "-c", std::string(kProbe)});
    if (probe.status.is_success()) return probe.output;
    throw Error(ErrorKind::kSystem, fmt::format("cannot check what is installed: {} {}: {}", python,
                                                probe.status.describe(), last_line(probe.output)));
  } catch (const StartError&) {
    return {};  // The C library works without Python.
  }
}

// The leading numbers: {2, 1, 0} of "2.1.0+cpu".
std::vector<std::int64_t> numbers_of(std::string_view version) {
  std::vector<std::int64_t> numbers;
  for (const auto part :
       split_at(version.substr(0, version.find_first_not_of("0123456789.")), '.')) {
    if (const auto number = parse_integer(part)) numbers.push_back(*number);
  }
  return numbers;
}

// Returns why the version is unsupported. Empty if it is supported, or unknown without an import.
std::string object_to_version(const std::string& module, std::string_view findings) {
  const auto is_before = [&](const std::string& package, std::string_view version) {
    return numbers_of(found(findings, package + ".version")) < numbers_of(version);
  };
  if (is_before(module, "0")) return {};
  if (module != "mxnet") {
    const std::string oldest = module == "torch" ? "1.13" : "2.8";
    return is_before(module, oldest) ? "the oldest supported version is " + oldest : "";
  }
  if (is_before(module, "1.9.1") || !is_before(module, "2")) return "only 1.9.1 is supported";
  if (is_before("numpy", "1.24")) return {};
  return "it needs a NumPy below 1.24, not " + found(findings, "numpy.version");
}

Framework judge(const std::string& label, const std::string& module, std::string_view findings) {
  const auto unusable = [&](const std::string& reason) {
    return Framework{label, module, false, reason};
  };
  if (found(findings, "python").empty()) return unusable("there is no Python");
  if (found(findings, "horovod").empty()) return unusable("this Python has no package horovod");
  if (found(findings, "horovod." + module).empty()) {
    return unusable("this version has no module horovod." + module);
  }
  const std::string folder = found(findings, module);
  if (folder.empty()) return unusable("this Python has no package " + module);
  if (const std::string objection = object_to_version(module, findings); !objection.empty()) {
    Framework refused = unusable(
        fmt::format("{} at {}; {}", found(findings, module + ".version"), folder, objection));
    refused.has_wrong_version = true;
    return refused;
  }
  return {label, module, true, folder};
}

}  // namespace

Installation inspect_installation(const fs::path& executable) {
  Installation installation{
      .executable = executable, .python = python_for(executable), .mpi = find_mpi()};
  const std::string findings = run_probe(installation.python);
  installation.python_finding = found(findings, "python");
  installation.package = found(findings, "horovod");
  installation.library = found(findings, "library");
  if (installation.library.empty()) installation.library = find_library_beside(executable);
  const std::string nccl_folders = found(findings, "nccl");
  std::vector<std::string> folders;
  for (const std::string_view folder : split_at(nccl_folders, ':')) {
    if (!folder.empty()) folders.emplace_back(folder);
  }
  installation.nccl = NcclLibrary::find(Environment::current(), folders);
  installation.frameworks = {judge("TensorFlow", "tensorflow", findings),
                             judge("PyTorch", "torch", findings),
                             judge("MXNet", "mxnet", findings)};
  return installation;
}

void try_frameworks(Installation& installation) {
  for (Framework& framework : installation.frameworks) {
    if (!framework.is_usable) continue;
    const Captured trial =
        capture({installation.executable, "-np", "2", "-H", "localhost:2", "--",
                 installation.python, "-c", std::string(kTrial), framework.module});
    framework.is_usable = trial.status.is_success();
    if (framework.is_usable) {
      framework.finding = fmt::format("{} at {}; an allreduce on 2 ranks gave the right sum",
                                      found(trial.output, "version"), framework.finding);
      continue;
    }
    const std::string error = found(trial.output, "error");
    framework.finding = fmt::format("it is at {}, but an allreduce failed: {}", framework.finding,
                                    error.empty() ? last_line(trial.output) : error);
  }
}

namespace {

std::string box(bool ticked, std::string_view label) {
  return fmt::format("\n    [{}] {}", ticked ? 'X' : ' ', label);
}

std::string detail(std::string_view label, std::string_view text) {
  return fmt::format("{:<12}{}\n", fmt::format("{}:", label), text.empty() ? "not found" : text);
}

}  // namespace

std::string build_report(const Installation& installation) {
  const bool has_gloo = !installation.library.empty();
  std::string report = fmt::format("Horovod v{}:", version());
  report += "\n\nAvailable Frameworks:";
  for (const Framework& each : installation.frameworks) report += box(each.is_usable, each.label);
  report += "\n\nAvailable Controllers:";
  report += box(installation.mpi.vendor.has_value(), "MPI");
  report += box(has_gloo, "Gloo");
  report += "\n\nAvailable Tensor Operations:";
  report += box(has_gloo && installation.nccl, "NCCL");
  for (const char* absent : {"DDL", "CCL", "MPI"}) report += box(false, absent);
  return report + box(has_gloo, "Gloo") + "    \n";
}

std::string build_details(const Installation& installation) {
  std::string text =
      detail("horovodrun", fmt::format("{} at {}", version(), installation.executable.string()));
  text += detail("Python", installation.python_finding);
  text += detail("horovod", installation.package);
  for (const Framework& each : installation.frameworks) text += detail(each.label, each.finding);
  text += detail("Gloo", installation.library.empty() ? "libhvd.so.1, which holds it, was not found"
                                                      : "in " + installation.library);
  text += detail("MPI", installation.mpi.finding + ". It only starts ranks, and carries no tensor");
  text += detail("NCCL", (installation.nccl ? "" : "not found: ") + installation.nccl.describe());
  text += detail("DDL", "IBM's DDL is not supported");
  text += detail("CCL", "Intel's oneCCL is not supported");
  return text + '\n';
}

}  // namespace hvd::launcher
