// Everything that the runtime takes from the environment, read once and checked.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/environment.h"
#include "common/log.h"
#include "rendezvous/session.h"

namespace hvd {

class Gpus;
class SharedHeap;

// The settings that must be equal on all ranks. The rendezvous server compares them.
struct Tuning {
  bool allow_shared_memory = true;
  std::size_t fusion_threshold = std::size_t{128} << 20;
  std::size_t cache_capacity = 1024;
  // How long asynchronous operations are held back to be fused, on a GPU or when no core is spare.
  // It is short enough to still overlap with any significant backward pass.
  std::chrono::milliseconds gather_time{5};

  std::string describe() const;
};

struct Settings {
  // Throws an Error of kind kInvalidArgument that names the variable at fault.
  static Settings read(const Environment& environment);

  Log log() const { return Log(log_level, log_shows_time); }
  // Logs at INFO. --verbose shows the line only if `is_speaker`, that is, on one rank of a group.
  void log_verbose(bool is_speaker, const std::string& text) const;

  int rank = 0;
  int size = 1;
  // Set only in an elastic job, where `rank` and `size` are valid only until init.
  std::optional<int> worker;
  int local_rank = 0;
  std::string host = "localhost";
  std::optional<RendezvousAddress> rendezvous;  // Absent in a process without a job.
  // If only some of the launched ranks form the job, those ranks in order. Otherwise empty.
  std::vector<int> members;
  std::vector<std::string> interfaces;  // If not empty, the only interfaces to use between hosts.
  std::optional<std::chrono::seconds> start_limit;
  Tuning tuning;
  std::string agreement;  // The program's own settings, which must also be equal on all ranks.
  std::string timeline_path;
  bool timeline_marks_cycles = false;
  std::vector<int> engine_cores;  // By local rank.
  std::chrono::seconds silence_limit{kDefaultSilenceSeconds};
  std::chrono::seconds stall_warning{60};  // Zero means never, here and below.
  std::chrono::seconds stall_shutdown{0};
  std::chrono::seconds deadlock_shutdown{0};
  LogLevel log_level = LogLevel::kWarning;
  bool log_shows_time = true;
  bool is_verbose = false;
  // If so, a wait for an operation on a GPU makes only the caller's stream wait, and not the host.
  bool completes_on_stream = false;

  // These are owned by the Process, and are optional.
  Session::StackSource stack_source;
  std::function<void(Usage& usage, bool is_at_standstill)> sample_program;
  std::shared_ptr<TimelineWriter> timeline_writer;  // For a process without a launcher.
  std::shared_ptr<Gpus> gpus;
  std::shared_ptr<SharedHeap> heap;
};

// Forms a job from some of the launched ranks, for init(comm=[...]).
// Renumbers `settings` by the order of `ranks`. The ranks that are not listed get a warning, and
// form a job of their own. Throws an Error of kind kInvalidArgument for a list that names no job.
void narrow_to_subset(Settings& settings, const std::vector<int>& ranks);

}  // namespace hvd
