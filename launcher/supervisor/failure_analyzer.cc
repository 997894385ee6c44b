#include "launcher/supervisor/failure_analyzer.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace hvd::launcher {
namespace {

constexpr std::size_t kMaxOperationsNamed = 3;

}  // namespace

void FailureAnalyzer::note(const event::RankExited& exit) {
  const bool was_awaited = cause_ && !is_settled_ && cause_->left_earlier == exit.worker;
  if (exit.status.is_success()) {
    if (was_awaited ||
        (exit.first_to_leave.value_or(exit.worker) == exit.worker && !early_success_)) {
      early_success_ = exit;
    }
    return;
  }
  if (cause_ && !was_awaited) return;
  const bool is_first = was_awaited || exit.first_to_leave == exit.worker;
  cause_ = {
      .status = exit.status.shell_status(),
      .line = fmt::format("{} {}", worker_table_->describe(exit.worker), exit.status.describe()),
      .worker = exit.worker,
      .has_exited = true,
      .last_errors = exit.last_errors,
      .left_earlier = is_first ? std::nullopt : exit.first_to_leave};
}

void FailureAnalyzer::note(const event::RankFroze& froze) {
  if (cause_ && suspect() != froze.worker) return;
  cause_ = {.line = fmt::format("{} {}", worker_table_->describe(froze.worker), froze.how),
            .worker = froze.worker,
            .last_errors = froze.last_errors};
}

void FailureAnalyzer::note(const server_event::Interrupted& interrupted) {
  interruptions_.emplace(interrupted.worker, interrupted.operation);
}

std::string FailureAnalyzer::note(const event::AgentEnded& ended) {
  const std::string& name = worker_table_->host_name(ended.host);
  const std::set<int>& lost = worker_table_->running_on(ended.host);
  std::string line = fmt::format("the agent on {} failed: {}", name,
                                 ended.error.empty() ? "it left too soon" : ended.error);
  if (ended.is_unreachable) {
    line = fmt::format(
        "{}{} {}", name,
        lost.empty() ? "" : fmt::format(", with {},", worker_table_->describe_ranks(lost)),
        ended.error);
  }
  // The suspect left only because its agent was lost.
  if (const auto worker = suspect(); worker && lost.contains(*worker)) cause_.reset();
  if (!cause_) cause_ = {.line = line};
  return line;
}

bool FailureAnalyzer::note_cause(std::string line, int status) {
  if (cause_) return false;
  cause_ = {.status = status, .line = std::move(line)};
  return true;
}

void FailureAnalyzer::note_error(std::string line) {
  if (!cause_ && !error_) error_ = std::move(line);
}

void FailureAnalyzer::forget() { *this = FailureAnalyzer(*worker_table_); }

std::optional<int> FailureAnalyzer::suspect() const {
  const auto worker = cause_ && !is_settled_ ? cause_->left_earlier : std::nullopt;
  return worker && worker_table_->is_running(*worker) ? worker : std::nullopt;
}

std::optional<int> FailureAnalyzer::failed_worker() const {
  return cause_ && cause_->has_exited ? cause_->worker : std::nullopt;
}

// Tools search a job's log for "non-zero status", "Process name:" and "Exit code:".
JobOutcome FailureAnalyzer::outcome() const {
  if (!cause_) return {};
  JobOutcome outcome{.status = cause_->status};
  std::vector<std::string>& lines = outcome.lines;
  if (const auto failed = failed_worker()) {
    lines = {own_line("the job failed, because a process ended with non-zero status"),
             fmt::format("Process name: {}", (*worker_table_)[*failed].first_rank),
             fmt::format("Exit code: {}", cause_->status)};
  }
  const Cause first = first_cause();
  if (!first.last_errors.empty()) {
    lines.push_back(own_line(fmt::format("the last error output of rank {}:",
                                         (*worker_table_)[first.worker.value_or(0)].rank)));
    for (const std::string& text : first.last_errors) lines.push_back("    " + text);
  }
  if (const auto others = describe_interruptions(first.worker)) lines.push_back(own_line(*others));
  lines.push_back(own_line(first.line));
  return outcome;
}

// If the failed rank had got an error from an operation, it only passed that error on.
FailureAnalyzer::Cause FailureAnalyzer::first_cause() const {
  Cause cause = cause_.value();
  const auto failed = failed_worker();
  if (!failed) return cause;
  if (interruptions_.contains(*failed)) {
    if (error_) return {.line = *error_};
    const bool has_exited = early_success_ && early_success_->worker == cause.left_earlier.value_or(
                                                                            early_success_->worker);
    if (has_exited) {
      return {.line = fmt::format("{} {} while others still needed it",
                                  worker_table_->describe(early_success_->worker),
                                  early_success_->status.describe()),
              .worker = early_success_->worker,
              .last_errors = early_success_->last_errors};
    }
    if (cause.left_earlier) {
      return {.line = worker_table_->describe(*cause.left_earlier) +
                      " called shutdown() while others still needed it",
              .worker = cause.left_earlier};
    }
  }
  if (cause.left_earlier) {
    cause.line +=
        fmt::format(", after {} had left the job", worker_table_->describe(*cause.left_earlier));
  }
  return cause;
}

std::optional<std::string> FailureAnalyzer::describe_interruptions(
    std::optional<int> culprit) const {
  std::map<std::string, std::set<int>> workers_in;
  for (const auto& [worker, operation] : interruptions_) {
    if (worker != culprit) workers_in[operation].insert(worker);
  }
  if (workers_in.empty()) return std::nullopt;
  std::vector<std::pair<std::string, std::set<int>>> groups(workers_in.begin(), workers_in.end());
  std::ranges::sort(groups, {}, [](const auto& group) { return *group.second.begin(); });
  std::vector<std::string> parts;
  for (const auto& [operation, workers] : groups) {
    if (parts.size() == kMaxOperationsNamed) {
      parts.emplace_back("...");
      break;
    }
    parts.push_back(fmt::format("{} {} in {}", worker_table_->describe_ranks(workers),
                                workers.size() == 1 ? "was" : "were", operation));
  }
  return fmt::format("meanwhile, {}", fmt::join(parts, "; "));
}

}  // namespace hvd::launcher
