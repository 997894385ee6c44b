// A snapshot of what the rendezvous server knows about one worker.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "rendezvous/health/wait_table.h"

namespace hvd {

struct WorkerSurvey {
  enum class Stage : std::uint8_t { kInInit, kWorking, kWaiting, kLeft };

  Stage stage = Stage::kInInit;
  Clock::duration silence{};
  Clock::duration awaited{};
  std::uint64_t finished_count = 0;
  std::vector<std::string> last_finished;  // Oldest first.
  std::uint64_t pending_count = 0;
  std::vector<OpenOperation> open;  // The oldest few, with `waiting` left empty.
};

struct Survey {
  std::map<int, WorkerSurvey> workers;  // Every worker that has ever called init.
  std::string deadlock;                 // Empty unless the job is deadlocked.
};

}  // namespace hvd
