#include "launcher/supervisor/supervisor.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <utility>

namespace hvd::launcher {

Supervisor::Supervisor(const Layout& layout, Timeouts timeouts) : timeouts_(timeouts) {
  const int size = layout.back().ranks.back().rank + 1;
  for (const HostLayout& host : layout) {
    const int id = worker_table_.add_host(host.name);
    for (const Placement& place : host.ranks)
      worker_table_.add_worker(id, place.local_rank, place.rank);
    actions_.emplace_back(action::StartRanks{id, host, size});
  }
}

Supervisor::Supervisor(const ElasticRules& rules, Timeouts timeouts) : timeouts_(timeouts) {
  driver_.emplace(rules, timeouts.notice + timeouts.grace, worker_table_, analyzer_, actions_);
}

Actions Supervisor::handle(const Event& event, Time now) {
  std::visit(
      [this, now](const auto& happened) {
        if constexpr (requires { this->on(happened, now); }) {
          this->on(happened, now);
        } else if (is_recovering()) {
          driver_->on(happened, now);
        }
      },
      event);
  if (is_recovering()) {
    if (const auto outcome = driver_->reconcile(now)) {
      if (!outcome->empty()) conclusion_ = *outcome;
      begin_ending(SIGTERM, now);
    }
  }
  return std::exchange(actions_, {});
}

std::optional<Time> Supervisor::next_deadline() const {
  if (is_recovering()) return driver_->next_deadline();
  if (phase_ == Phase::kRunning || is_over()) return std::nullopt;
  return std::min({suspect_deadline_.value_or(phase_deadline_), reminder_.value_or(phase_deadline_),
                   phase_deadline_});
}

JobOutcome Supervisor::outcome() const {
  JobOutcome outcome = analyzer_.outcome();
  if (conclusion_) outcome.lines.push_back(own_line(*conclusion_));
  outcome.lines.insert(outcome.lines.begin(), remarks_.begin(), remarks_.end());
  if (outcome.status == 0 && !outcome.lines.empty()) outcome.status = kLauncherFailure;
  const std::vector<std::string> kills = describe_kills();
  // The cause stays last.
  outcome.lines.insert(outcome.lines.end() - (outcome.lines.empty() ? 0 : 1), kills.begin(),
                       kills.end());
  return outcome;
}

std::vector<std::string> Supervisor::describe_kills() const {
  std::vector<std::string> lines;
  if (driver_ && !driver_->killed_after_dismissal().empty()) {
    lines.push_back(own_line(fmt::format(
        "earlier, killed {} dismissed worker(s) that took too long to exit. To allow more time, "
        "raise --grace-period",
        driver_->killed_after_dismissal().size())));
  }
  if (!killed_workers_.empty()) {
    lines.push_back(own_line(
        fmt::format("killed {} {}", worker_table_.describe_ranks(killed_workers_), kill_reason_)));
  }
  if (!hosts_with_leftovers_.empty()) {
    lines.push_back(own_line(fmt::format("killed the processes that ranks had left on {} {}",
                                         fmt::join(hosts_with_leftovers_, ", "), kill_reason_)));
  }
  return lines;
}

void Supervisor::on(const event::RankExited& exit, Time now) {
  if (!worker_table_.is_running(exit.worker)) return;
  const bool is_ours = was_ended_by_us(exit);
  if (phase_ == Phase::kKilling && exit.status.signal == SIGKILL && !frozen_.contains(exit.worker))
    killed_workers_.insert(exit.worker);
  // The launcher's own copy of the warning may still be on its way.
  if (exit.status.signal == SIGUSR1 || exit.status.signal == SIGUSR2) on(event::Warned{}, now);
  if (!exit.status.is_success() && !is_ours) {
    actions_.emplace_back(action::Announce{fmt::format("Process {} exit with status code {}.",
                                                       worker_table_[exit.worker].first_rank,
                                                       exit.status.shell_status())});
  }
  if (is_recovering()) return driver_->on(exit, now);

  const bool had_cause = analyzer_.has_cause();
  const bool was_suspect = analyzer_.suspect() == exit.worker;
  if (!is_ours && (!driver_ || was_suspect)) analyzer_.note(exit);
  worker_table_.remove_worker(exit.worker);
  if (was_suspect) {
    suspect_deadline_.reset();
    announce_culprit();
  } else if (!had_cause && analyzer_.has_cause()) {
    if (analyzer_.suspect()) {
      suspect_deadline_ = now + timeouts_.suspect;
    } else if (!worker_table_.running().empty()) {
      announce_culprit();
    }
    give_notice(now);
  }
  // Processes that the ranks left behind get the same grace period.
  if (worker_table_.running().empty()) begin_ending(SIGTERM, now);
}

void Supervisor::on(const event::RankFroze& froze, Time now) {
  if (is_recovering()) return driver_->on(froze, now);
  if (is_preempted_) return;  // It may only be swapping while it saves.
  if (!worker_table_.is_running(froze.worker) || !frozen_.insert(froze.worker).second) return;
  if (driver_ || (analyzer_.has_cause() && analyzer_.suspect() != froze.worker)) {
    actions_.push_back(remark(
        fmt::format("killing {}, which {}", worker_table_.describe(froze.worker), froze.how)));
  }
  if (!driver_) analyzer_.note(froze);
  actions_.emplace_back(action::EndRank{froze.worker, SIGKILL});
  give_notice(now);
}

void Supervisor::on(const event::AgentEnded& ended, Time now) {
  if (is_recovering()) return driver_->on(ended, now);
  if (!worker_table_.live_hosts().contains(ended.host)) return;
  if (ended.error.empty() && worker_table_.running_on(ended.host).empty()) {
    worker_table_.remove_host(ended.host);
    return;
  }
  // An elastic job has its outcome by now, and a host that is lost after that changes nothing.
  if (!driver_) {
    const std::string line = own_line(analyzer_.note(ended));
    if (analyzer_.outcome().lines.back() != line) remarks_.push_back(line);
  }
  worker_table_.remove_host(ended.host);
  worker_table_.running().empty() ? begin_ending(SIGTERM, now) : give_notice(now);
}

void Supervisor::on(const event::StartFailed& failed, Time now) {
  if (is_recovering()) return driver_->on(failed, now);
  if (!worker_table_.remove_host(failed.host) || failed.error.empty() || driver_) return;
  analyzer_.note_cause(fmt::format("cannot start ranks on {}: {}",
                                   worker_table_.host_name(failed.host), failed.error));
  give_notice(now);
}

void Supervisor::on(const event::LibraryUsed& /*used*/, Time /*now*/) { is_library_used_ = true; }

void Supervisor::on(const event::Aborted& aborted, Time now) {
  end_for(aborted.error, kLauncherFailure, SIGTERM, now);
}

// Only a repeated Ctrl-C kills at once, since tools such as timeout(1) send their SIGTERM twice.
void Supervisor::on(const event::Interrupted& interrupt, Time now) {
  const bool is_repeat = std::exchange(was_interrupted_, true);
  drop_suspicion(interrupt.signal);
  end_for("ended the job on " + describe_signal(interrupt.signal), kLauncherFailure,
          interrupt.signal, now);
  if (interrupt.is_preemption) {
    // The job may be ending already, if the signal reached a rank before it reached us.
    if (!std::exchange(is_preempted_, true) && phase_ == Phase::kEnding &&
        timeouts_.preemption > timeouts_.grace) {
      wait_until(now + timeouts_.preemption, now);
    }
  } else if (is_repeat && interrupt.signal == SIGINT) {
    kill_everything("on a repeated interrupt, before the --grace-period was over", now);
  }
}

void Supervisor::on(const event::Warned& /*warned*/, Time now) {
  // A signal that asks for regular checkpoints must not keep a failed job alive for ever.
  if (phase_ != Phase::kRunning && warning_end_ >= phase_deadline_) return;
  warning_end_ = now + timeouts_.warning;
  if (phase_ == Phase::kOnNotice && warning_end_ > phase_deadline_) wait_until(warning_end_, now);
}

void Supervisor::on(const event::LeftoversKilled& killed, Time /*now*/) {
  hosts_with_leftovers_.insert(worker_table_.host_name(killed.host));
}

void Supervisor::on(const event::OutputClosed& /*closed*/, Time now) {
  end_for("ended the job because its output was closed",
          ExitStatus{.signal = SIGPIPE}.shell_status(), SIGTERM, now);
}

void Supervisor::on(const event::TimePassed& /*passed*/, Time now) {
  if (phase_ == Phase::kRunning) return;
  const bool is_due = now >= phase_deadline_;
  if (suspect_deadline_ && (now >= *suspect_deadline_ || (is_due && phase_ == Phase::kEnding))) {
    drop_suspicion(SIGTERM);
  }
  if (reminder_ && now >= *reminder_ && !is_due) remind(now);
  if (!is_due) return;
  if (phase_ == Phase::kOnNotice) {
    begin_ending(SIGTERM, now);
  } else if (phase_ == Phase::kEnding) {
    const std::chrono::seconds grace = is_preempted_ ? timeouts_.preemption : timeouts_.grace;
    kill_everything(fmt::format("after a grace period of {} s. To allow more time, as for a "
                                "checkpoint, raise --grace-period",
                                grace.count()),
                    now);
  } else {
    abandon_hosts();
  }
}

void Supervisor::on(const server_event::Formed& /*formed*/, Time /*now*/) {
  if (!driver_ && phase_ == Phase::kRunning) analyzer_.forget();
}

void Supervisor::on(const server_event::Failed& failed, Time now) {
  if (is_recovering()) return driver_->on(failed, now);
  if (driver_ || phase_ != Phase::kRunning) return;
  if (failed.fault == Fault::kLink || failed.fault == Fault::kStall) {
    analyzer_.note_cause(failed.cause);
    give_notice(now);
  } else if (failed.fault != Fault::kGone) {
    analyzer_.note_error(failed.cause);
  }
}

void Supervisor::on(const server_event::Interrupted& interrupted, Time /*now*/) {
  if (interrupted.worker < worker_table_.worker_count()) analyzer_.note(interrupted);
}

// A failure that an elastic job was recovering from is not the reason why it ends.
void Supervisor::end_for(std::string cause, int status, int signal, Time now) {
  if (is_recovering()) analyzer_.forget();
  analyzer_.note_cause(std::move(cause), status);
  begin_ending(signal, now);
}

void Supervisor::announce_culprit() {
  const auto worker = analyzer_.failed_worker();
  if (!worker) return;
  actions_.emplace_back(
      action::Announce{fmt::format("Terminating remaining workers after failure of Process {}.",
                                   worker_table_[*worker].first_rank)});
}

void Supervisor::drop_suspicion(int signal) {
  if (!std::exchange(suspect_deadline_, std::nullopt)) return;
  const auto suspect = analyzer_.suspect();
  if (!suspect) return;
  announce_culprit();
  analyzer_.clear_suspect();
  if (phase_ == Phase::kOnNotice) return;  // It gets its signal later, with the other ranks.
  actions_.emplace_back(action::EndRank{*suspect, signal});
  signals_sent_.insert(signal);
}

void Supervisor::give_notice(Time now) {
  if (phase_ != Phase::kRunning) return;
  if (!is_library_used_ && now >= warning_end_) return begin_ending(SIGTERM, now);
  phase_ = Phase::kOnNotice;
  wait_until(std::max(now + timeouts_.notice, warning_end_), now);
}

void Supervisor::begin_ending(int signal, Time now) {
  if (phase_ >= Phase::kEnding) return;
  phase_ = Phase::kEnding;
  wait_until(now + timeouts_.grace, now);
  signals_sent_.insert(signal);
  for (const int worker : worker_table_.running()) {
    if (frozen_.contains(worker) || (suspect_deadline_ && analyzer_.suspect() == worker)) continue;
    actions_.emplace_back(action::EndRank{worker, signal});
  }
  if (!driver_) return;
  for (const int host : worker_table_.live_hosts()) actions_.emplace_back(action::RetireHost{host});
}

// A scheduler's SIGKILL leaves no time for last lines, so a long wait is announced while it lasts.
void Supervisor::wait_until(Time deadline, Time now) {
  phase_deadline_ = deadline;
  const Time usual_end = now + std::max<Clock::duration>(timeouts_.grace, timeouts_.notice);
  reminder_ = deadline > usual_end ? std::optional(usual_end) : std::nullopt;
}

void Supervisor::remind(Time now) {
  reminder_.reset();
  const std::set<int>& running = worker_table_.running();
  actions_.push_back(remark(fmt::format(
      "waiting for {} to exit, until the scheduler ends the job or {} s have passed. "
      "--grace-period sets another limit",
      running.empty() ? "the ranks' child processes" : worker_table_.describe_ranks(running),
      std::chrono::round<std::chrono::seconds>(phase_deadline_ - now).count())));
}

void Supervisor::kill_everything(std::string when, Time now) {
  if (phase_ == Phase::kKilling) return;
  phase_ = Phase::kKilling;
  kill_reason_ = std::move(when);
  reminder_.reset();
  phase_deadline_ = now + timeouts_.kill;
  signals_sent_.insert(SIGKILL);
  for (const int host : worker_table_.live_hosts()) actions_.emplace_back(action::KillHost{host});
}

void Supervisor::abandon_hosts() {
  for (const int host : std::set(worker_table_.live_hosts())) {
    const std::string remark =
        own_line(fmt::format("gave up waiting for {} after SIGKILL; processes may be left there",
                             worker_table_.host_name(host)));
    if (driver_) {
      actions_.emplace_back(action::Announce{remark, Stream::kStderr});
    } else {
      remarks_.push_back(remark);
    }
    worker_table_.remove_host(host);
  }
}

bool Supervisor::was_ended_by_us(const event::RankExited& exit) const {
  return signals_sent_.contains(exit.status.signal) || frozen_.contains(exit.worker) ||
         (driver_ && driver_->was_dismissed(exit.worker));
}

}  // namespace hvd::launcher
