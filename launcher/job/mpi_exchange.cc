#include "launcher/job/mpi_exchange.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <utility>

namespace hvd::launcher {
namespace {

std::string remedy() {
  return fmt::format("set {}=0, with which MPI sees each process alone", kMpiWorldVariable);
}

std::string start_remedy() {
  return "Importing mpi4py.MPI starts it: do that on every rank, or " + remedy();
}

std::set<int> common(const std::set<int>& first, const std::set<int>& second) {
  std::set<int> both;
  std::ranges::set_intersection(first, second, std::inserter(both, both.end()));
  return both;
}

}  // namespace

MpiExchange::MpiExchange(EventLoop& loop, const WorkerTable& worker_table, Limits limits,
                         Handlers handlers)
    : worker_table_(&worker_table),
      limits_(limits),
      handlers_(std::move(handlers)),
      warning_timer_(loop),
      shutdown_timer_(loop) {}

void MpiExchange::on(const report::MpiEntered& entered) {
  if (starting_.empty()) watch(Clock::now());
  starting_.insert(entered.worker);
  inside_.insert(entered.worker);
  if (std::ssize(starting_) == worker_table_->worker_count()) starting_.clear();
  check_for_the_missing();
}

void MpiExchange::on(const report::MpiFence& fence) {
  fence_data_ += fence.data;
  fence_count_ += fence.rank_count;
  if (fence_count_ < worker_table_->worker_count()) return check_for_the_missing();
  fence_count_ = 0;
  handlers_.on_release({std::exchange(fence_data_, {})});
}

void MpiExchange::on(const report::MpiFinalized& finalized) {
  if (!starting_.contains(finalized.worker)) inside_.erase(finalized.worker);
}

void MpiExchange::on(const report::MpiFailed& failed) {
  if (is_over_) return;
  handlers_.on_warning(fmt::format("cannot serve MPI for {}: {}. Use --mpi, or {}",
                                   worker_table_->describe(failed.worker), failed.error, remedy()));
}

void MpiExchange::on(const report::Exited& exited) {
  is_over_ = is_over_ || !exited.status.is_success();
  if (exited_.empty() && starting_.empty() && !inside_.empty()) watch(Clock::now());
  exited_.insert(exited.worker);
  check_for_the_missing();
}

// Exiting without MPI_Finalize is an error only if others wait, since all ranks may do the same.
void MpiExchange::check_for_the_missing() {
  if (exited_.empty()) return;
  const std::string missing = worker_table_->describe(*exited_.begin());
  if (!starting_.empty() && !starting_.contains(*exited_.begin())) {
    fail(fmt::format("{} exited without starting MPI, and left {} waiting in MPI_Init. {}", missing,
                     worker_table_->describe_ranks(starting_), start_remedy()));
  } else if (fence_count_ > 0 && inside_.size() > common(inside_, exited_).size()) {
    fail(missing + " exited without calling MPI_Finalize, while others wait for it in MPI");
  }
}

void MpiExchange::watch(Clock::time_point since) {
  if (limits_.warning.count() > 0) warn_later(since);
  if (limits_.shutdown.count() == 0) return;
  shutdown_timer_.set(since + limits_.shutdown, [this, since] {
    if (!starting_.empty()) fail(describe_wait(since));
  });
}

void MpiExchange::warn_later(Clock::time_point since) {
  warning_timer_.set(Clock::now() + limits_.warning, [this, since] {
    const std::string wait = describe_wait(since);
    if (wait.empty() || is_over_) return;
    handlers_.on_warning(wait);
    warn_later(since);
  });
}

std::string MpiExchange::describe_wait(Clock::time_point since) const {
  const auto seconds = std::chrono::round<std::chrono::seconds>(Clock::now() - since).count();
  if (!starting_.empty()) {
    return fmt::format("MPI_Init on {} has waited {} s for {} to start MPI. {}",
                       worker_table_->describe_ranks(starting_), seconds,
                       worker_table_->describe_ranks(late_ranks()), start_remedy());
  }
  const std::set<int> gone = common(inside_, exited_);
  const std::set<int> left = common(inside_, worker_table_->running());
  if (gone.empty() || left.empty()) return "";
  return fmt::format(
      "{} exited {} s ago without calling MPI_Finalize, so that and any collective call of MPI "
      "will never return on {}",
      worker_table_->describe_ranks(gone), seconds, worker_table_->describe_ranks(left));
}

std::set<int> MpiExchange::late_ranks() const {
  std::set<int> late = worker_table_->running();
  for (const int worker : starting_) late.erase(worker);
  return late;
}

void MpiExchange::fail(const std::string& cause) {
  if (!std::exchange(is_over_, true)) handlers_.on_failure(cause);
}

}  // namespace hvd::launcher
