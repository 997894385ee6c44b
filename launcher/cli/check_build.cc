#include "launcher/cli/check_build.h"

#include <fmt/core.h>

#include "common/version.h"

namespace hvd::launcher {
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
