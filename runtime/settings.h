// Everything that the runtime takes from the environment, read once and checked.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/environment.h"
#include "common/log.h"
#include "rendezvous/session.h"

namespace hvd {

class Gpus;

// Ranks would fall out of step if these differed, so the roster compares them.
struct Tuning {
  bool allow_shared_memory = true;
  std::size_t fusion_threshold = std::size_t{128} << 20;
  std::size_t cache_capacity = 1024;
  // How long asynchronous work waits for its caller, and is fused meanwhile: on a GPU, and where no
  // core is spare. It is short enough to overlap with a backward pass that matters.
  std::chrono::milliseconds gather_time{5};

  std::string describe() const;
};

struct Settings {
  // Throws an Error of kind kInvalidArgument that names the variable at fault.
  static Settings read(const Environment& environment);

  Log log() const { return Log(log_level, log_shows_time); }
  // Logs at INFO, which --verbose shows for a rank that speaks for others too.
  void narrate(bool is_speaker, const std::string& text) const;

  int rank = 0;
  int size = 1;
  // Only in an elastic job, where the two above hold no longer than until init.
  std::optional<int> worker;
  int local_rank = 0;
  std::string host = "localhost";
  std::optional<RendezvousAddress> rendezvous;  // Absent for a process on its own.
  // For a job within a launch: which of the launched ranks form it, in order. Else empty.
  std::vector<int> members;
  std::vector<std::string> interfaces;  // The only ones to use between hosts, unless empty.
  std::optional<std::chrono::seconds> start_limit;
  Tuning tuning;
  std::string agreement;  // The program's own, which the roster compares too.
  std::string timeline_path;
  bool timeline_marks_cycles = false;
  std::vector<int> engine_cores;  // By local rank.
  std::chrono::seconds silence_limit{kDefaultSilenceSeconds};
  std::chrono::seconds stall_warning{60};  // Zero means never, as for the next.
  std::chrono::seconds stall_shutdown{0};
  LogLevel log_level = LogLevel::kWarning;
  bool log_shows_time = true;
  bool is_verbose = false;
  // If so, a wait for an operation on a GPU makes only the caller's stream wait, and not the host.
  bool completes_on_stream = false;

  // These two belong to the process, and are optional.
  Session::StackSource stack_source;
  std::shared_ptr<Gpus> gpus;
};

}  // namespace hvd
