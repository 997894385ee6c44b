// Works out the first cause among all that goes wrong, and words the launcher's last lines.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/supervisor/crew.h"
#include "launcher/supervisor/events.h"

namespace hvd::launcher {

inline constexpr int kLauncherFailure = 1;

struct Verdict {
  int status = 0;
  std::vector<std::string> lines;  // The last one names the cause.
};

// One failure sets off others, which may be heard of first. A rank that raises an exception, for
// one, leaves the job on its way out; its peers then get errors, and may exit before it does.
class Blame {
 public:
  explicit Blame(const Crew& crew) : crew_(&crew) {}

  // Every exit but those that the launcher has brought about.
  void note(const event::RankExited& exit);
  void note(const event::RankFroze& froze);
  void note(const news::Interrupted& interrupted);
  // Before the host leaves the crew. Returns the line that describes it.
  std::string note(const event::AgentEnded& ended);
  // Returns false if there is an earlier cause.
  bool note_cause(std::string line, int status = kLauncherFailure);
  // The ranks got this error and may cope with it. It is the cause if one of them then fails.
  void note_error(std::string line);
  // A new generation has formed.
  void forget();

  bool has_cause() const { return cause_.has_value(); }
  // The running worker that left the job before the one that has failed, and may yet show why.
  std::optional<int> suspect() const;
  void acquit_suspect() { is_settled_ = true; }
  // The worker whose exit status counts.
  std::optional<int> failed_worker() const;

  Verdict verdict() const;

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

  const Crew* crew_;
  std::optional<Cause> cause_;
  std::optional<std::string> error_;
  std::optional<event::RankExited> early_success_;  // Of the first to leave.
  std::map<int, std::string> interruptions_;        // By worker.
  bool is_settled_ = false;
};

}  // namespace hvd::launcher
