// Finds the root cause among a job's failures, and writes the launcher's last lines.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/supervisor/events.h"
#include "launcher/supervisor/worker_table.h"

namespace hvd::launcher {

inline constexpr int kLauncherFailure = 1;

struct JobOutcome {
  int status = 0;
  std::vector<std::string> lines;  // The last one names the cause.
};

// One failure causes others, which may be reported first. For example, a rank that raises an
// exception leaves the job while it unwinds. Its peers then get errors, and may exit before it
// does.
class FailureAnalyzer {
 public:
  explicit FailureAnalyzer(const WorkerTable& worker_table) : worker_table_(&worker_table) {}

  // Call it for every exit that the launcher did not cause itself.
  void note(const event::RankExited& exit);
  void note(const event::RankFroze& froze);
  void note(const server_event::Interrupted& interrupted);
  // Call it before the host is removed from the WorkerTable. Returns a line that describes the
  // loss.
  std::string note(const event::AgentEnded& ended);
  // Returns false if there is an earlier cause.
  bool note_cause(std::string line, int status = kLauncherFailure);
  // The ranks got this error, and may recover from it. It becomes the cause if one of them then
  // fails.
  void note_error(std::string line);
  // Call it when a new generation has formed.
  void forget();

  bool has_cause() const { return cause_.has_value(); }
  // A running worker that left the job before the failed one did, and whose exit may be the real
  // cause.
  std::optional<int> suspect() const;
  void clear_suspect() { is_settled_ = true; }
  // The worker whose exit status becomes the job's.
  std::optional<int> failed_worker() const;

  JobOutcome outcome() const;

 private:
  struct Cause {
    int status = kLauncherFailure;
    std::string line;
    std::optional<int> worker;
    bool has_exited = false;
    std::vector<std::string> last_errors;
    std::optional<int> left_earlier;
  };

  Cause first_cause() const;
  std::optional<std::string> describe_interruptions(std::optional<int> culprit) const;

  const WorkerTable* worker_table_;
  std::optional<Cause> cause_;
  std::optional<std::string> error_;
  std::optional<event::RankExited> early_success_;  // The exit of the first worker to leave.
  std::map<int, std::string> interruptions_;        // By worker.
  bool is_settled_ = false;
};

}  // namespace hvd::launcher
