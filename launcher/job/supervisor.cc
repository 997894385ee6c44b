#include "launcher/job/supervisor.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <utility>

namespace hvd::launcher {
namespace {

constexpr int kLauncherFailure = 1;

std::string line(std::string_view text) { return fmt::format("horovodrun: {}", text); }

}  // namespace

Supervisor::Supervisor(Layout layout, Timeouts timeouts)
    : layout_(std::move(layout)), timeouts_(timeouts) {
  for (int host = 0; std::cmp_less(host, layout_.size()); ++host) {
    live_hosts_.insert(host);
    for (const Placement& place : layout_[host].ranks) {
      running_ranks_.insert(place.rank);
      host_of_rank_.push_back(host);
    }
  }
}

std::vector<Action> Supervisor::handle(const Event& event, Time now) {
  std::visit([this, now](const auto& happened) { this->on(happened, now); }, event);
  return std::exchange(actions_, {});
}

std::optional<Supervisor::Time> Supervisor::next_deadline() const {
  if (phase_ == Phase::kRunning || is_over()) return std::nullopt;
  return suspicion_ ? std::min(suspicion_->deadline, phase_deadline_) : phase_deadline_;
}

Verdict Supervisor::verdict() const {
  Verdict verdict{.status = remarks_.empty() ? 0 : kLauncherFailure, .lines = remarks_};
  if (cause_) {
    verdict.status = cause_->status;
    verdict.lines.insert(verdict.lines.end(), cause_->lines.begin(), cause_->lines.end());
  }
  return verdict;
}

void Supervisor::on(const event::RankExited& exit, Time now) {
  if (running_ranks_.erase(exit.rank) == 0) return;
  const bool has_failed = !exit.status.is_success();
  if (has_failed && !was_ended_by_us(exit.status)) {
    actions_.emplace_back(action::Announce{fmt::format("Process {} exit with status code {}.",
                                                       exit.rank, exit.status.shell_status())});
  }

  if (suspicion_ && suspicion_->suspect == exit.rank) {
    const int culprit = has_failed ? exit.rank : suspicion_->failed_rank;
    suspicion_.reset();
    if (has_failed) blame(exit.rank, exit.status, std::nullopt);
    announce_culprit(culprit);
  } else if (has_failed && !cause_) {
    on_first_failure(exit, now);
  }
  // What the ranks left running has the same time to end.
  if (running_ranks_.empty()) begin_ending(SIGTERM, now);
}

void Supervisor::on(const event::AgentEnded& ended, Time now) {
  if (live_hosts_.erase(ended.host) == 0) return;
  std::size_t lost_ranks = 0;
  for (const Placement& place : layout_[ended.host].ranks) {
    lost_ranks += running_ranks_.erase(place.rank);
  }
  if (ended.error.empty() && lost_ranks == 0) return;

  std::string trouble = line(fmt::format("the agent on {} failed: {}", layout_[ended.host].name,
                                         ended.error.empty() ? "it left too soon" : ended.error));
  if (suspicion_ && host_of(suspicion_->suspect) == ended.host) {
    // The suspect left because its agent did, which is then the first cause.
    suspicion_.reset();
    cause_.reset();
  }
  if (cause_) {
    remarks_.push_back(std::move(trouble));
  } else {
    end_job({kLauncherFailure, {std::move(trouble)}}, SIGTERM, now);
  }
}

void Supervisor::on(const event::StartFailed& failed, Time now) {
  if (live_hosts_.erase(failed.host) == 0) return;
  const HostLayout& host = layout_[failed.host];
  for (const Placement& place : host.ranks) running_ranks_.erase(place.rank);
  if (failed.error.empty()) return;
  end_job({kLauncherFailure,
           {line(fmt::format("cannot start ranks on {}: {}", host.name, failed.error))}},
          SIGTERM, now);
}

// Only Ctrl-C means more when repeated: tools such as timeout(1) send their one SIGTERM twice.
void Supervisor::on(const event::Interrupted& interrupt, Time now) {
  const bool is_repeat = std::exchange(was_interrupted_, true);
  drop_suspicion(interrupt.signal);
  end_job({kLauncherFailure, {line("ended the job on " + describe_signal(interrupt.signal))}},
          interrupt.signal, now);
  if (is_repeat && interrupt.signal == SIGINT) kill_everything(now);
}

void Supervisor::on(const event::OutputClosed& /*closed*/, Time now) {
  end_job({ExitStatus{.signal = SIGPIPE}.shell_status(),
           {line("ended the job because its output was closed")}},
          SIGTERM, now);
}

void Supervisor::on(const event::TimePassed& /*passed*/, Time now) {
  if (suspicion_ && now >= std::min(suspicion_->deadline, phase_deadline_)) drop_suspicion(SIGTERM);
  if (phase_ == Phase::kRunning || now < phase_deadline_) return;
  if (phase_ == Phase::kEnding) {
    kill_everything(now);
  } else {
    abandon_hosts();
  }
}

void Supervisor::on_first_failure(const event::RankExited& exit, Time now) {
  const auto left_earlier = exit.first_to_leave == exit.rank ? std::nullopt : exit.first_to_leave;
  blame(exit.rank, exit.status, left_earlier);
  if (left_earlier && running_ranks_.contains(*left_earlier)) {
    suspicion_ = {*left_earlier, exit.rank, now + timeouts_.suspect};
  } else if (!running_ranks_.empty()) {
    announce_culprit(exit.rank);
  }
  begin_ending(SIGTERM, now);
}

// Tools search a job's log for "non-zero status", "Process name:" and "Exit code:".
void Supervisor::blame(int rank, const ExitStatus& status, std::optional<int> left_earlier) {
  std::string summary = fmt::format("{} {}", name_rank(rank), status.describe());
  if (left_earlier) summary += fmt::format(", after {} had left the job", name_rank(*left_earlier));
  cause_ = {status.shell_status(),
            {line("the job failed, because a process ended with non-zero status"),
             fmt::format("Process name: {}", rank),
             fmt::format("Exit code: {}", status.shell_status()), line(summary)}};
}

void Supervisor::announce_culprit(int rank) {
  actions_.emplace_back(action::Announce{
      fmt::format("Terminating remaining workers after failure of Process {}.", rank)});
}

void Supervisor::drop_suspicion(int signal) {
  if (!suspicion_) return;
  announce_culprit(suspicion_->failed_rank);
  actions_.emplace_back(action::EndRank{suspicion_->suspect, signal});
  signals_sent_.insert(signal);
  suspicion_.reset();
}

void Supervisor::end_job(Verdict cause, int signal, Time now) {
  if (!cause_) cause_ = std::move(cause);
  begin_ending(signal, now);
}

void Supervisor::begin_ending(int signal, Time now) {
  if (phase_ != Phase::kRunning) return;
  phase_ = Phase::kEnding;
  phase_deadline_ = now + timeouts_.grace;
  signals_sent_.insert(signal);
  for (const int rank : running_ranks_) {
    if (suspicion_ && suspicion_->suspect == rank) continue;
    actions_.emplace_back(action::EndRank{rank, signal});
  }
}

void Supervisor::kill_everything(Time now) {
  if (phase_ == Phase::kKilling) return;
  phase_ = Phase::kKilling;
  phase_deadline_ = now + timeouts_.kill;
  signals_sent_.insert(SIGKILL);
  for (const int host : live_hosts_) actions_.emplace_back(action::KillHost{host});
}

void Supervisor::abandon_hosts() {
  for (const int host : std::exchange(live_hosts_, {})) {
    remarks_.push_back(line(fmt::format(
        "gave up waiting for {} after SIGKILL; processes may be left there", layout_[host].name)));
  }
  running_ranks_.clear();
}

bool Supervisor::was_ended_by_us(const ExitStatus& status) const {
  return signals_sent_.contains(status.signal);
}

std::string Supervisor::name_rank(int rank) const {
  return fmt::format("rank {} on {}", rank, layout_[host_of(rank)].name);
}

}  // namespace hvd::launcher
