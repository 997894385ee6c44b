#include "rendezvous/generation.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "common/error.h"
#include "common/overloaded.h"
#include "common/wire.h"

namespace hvd {

void Store::put(const Put& request) {
  Entry& entry = entries_[request.key];
  entry.value = request.value;
  publish(request.key, entry);
}

void Store::get(int rank, const Get& request) {
  Entry& entry = entries_[request.key];
  entry.readers.push_back(rank);
  if (entry.present) publish(request.key, entry);
}

void Store::vote(int rank, const Vote& request) {
  Entry& entry = entries_[request.key];
  entry.readers.push_back(rank);
  if (entry.value.empty()) entry.value = request.objection;
  if (++entry.votes == 1) ++open_votes_;
  if (entry.votes != request.quorum) return;
  --open_votes_;
  publish(request.key, entry);
}

void Store::erase(std::string_view key_prefix) {
  auto entry = entries_.lower_bound(key_prefix);
  while (entry != entries_.end() && entry->first.starts_with(key_prefix)) {
    entry = entries_.erase(entry);
  }
}

void Store::publish(const std::string& key, Entry& entry) {
  entry.present = true;
  const Value value{key, entry.value};
  for (const int rank : std::exchange(entry.readers, {})) reply_(rank, value);
}

namespace {

constexpr std::size_t kMaxOpenPerWorker = 4;
// Two heartbeat periods, so that every rank has reported since the last change.
constexpr std::chrono::seconds kDeadlockAge{1};
// A rank that sends no heartbeat for this long is judged by its last one.
constexpr std::chrono::milliseconds kHeartbeatPatience{1500};
constexpr std::chrono::seconds kStacksPatience{3};

Welcome compose_welcome(std::uint64_t number, const std::vector<JoiningWorker>& joiners) {
  Welcome welcome{.generation = number};
  std::unordered_map<std::string, int> host_index;
  for (const JoiningWorker& joiner : joiners) {
    const Join& join = joiner.join;
    const auto [known, is_new] = host_index.emplace(join.host, static_cast<int>(host_index.size()));
    if (is_new) welcome.host_names.push_back(join.host);
    welcome.host_of_rank.push_back(known->second);
    if (join.is_elastic) welcome.local_ranks.push_back(join.local_rank);
  }
  return welcome;
}

WorkerState::Stage stage_of(const WaitTable::Row& row) {
  using enum WorkerState::Stage;
  if (row.has_left) return kLeft;
  if (row.activity.empty()) return kInInit;
  return row.is_blocked() ? kWaiting : kWorking;
}

}  // namespace

Generation::Generation(std::uint64_t number, const std::vector<JoiningWorker>& joiners,
                       RendezvousCallbacks callbacks)
    : callbacks_(std::move(callbacks)),
      store_([this](int rank, const Value& value) {
        if (const auto connection = members_[rank].connection) callbacks_.send(*connection, value);
      }),
      waits_(static_cast<int>(joiners.size())),
      inspector_(joiners.front().join.limits),
      usage_(static_cast<int>(joiners.size()),
             std::chrono::seconds(joiners.front().join.limits.stall_warning_seconds)) {
  ServerMessage welcome = compose_welcome(number, joiners);
  server_event::Formed formed;
  for (const auto& [connection, worker, join] : joiners) {
    rank_of_[connection] = std::get<Welcome>(welcome).rank = static_cast<int>(members_.size());
    members_.push_back({worker, join.host, join.limits.silence_seconds, connection});
    formed.workers.push_back(worker);
    callbacks_.send(connection, welcome);
  }
  callbacks_.report(std::move(formed));
}

std::optional<int> Generation::rank_of(ConnectionId connection) const {
  const auto found = rank_of_.find(connection);
  return found == rank_of_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<int> Generation::first_to_leave() const {
  return first_to_leave_ ? std::optional(members_[*first_to_leave_].worker) : std::nullopt;
}

void Generation::note_return(int rank) {
  if (first_to_leave_ == rank) first_to_leave_.reset();
}

void Generation::serve(int rank, const RankMessage& message) {
  const int worker = members_[rank].worker;
  std::visit(
      Overloaded{
          [&](const Put& put) { store_.put(put); }, [&](const Get& get) { store_.get(rank, get); },
          [&](const Vote& vote) {
            store_.vote(rank, vote);
            tell_departures_to_voters();
          },
          [&](const Heartbeat& beat) {
            waits_.update(rank, beat.activity, beat.usage.is_idle);
            usage_.add(rank, beat.usage);
            members_[rank].lacks_descriptors = beat.lacks_descriptors;
          },
          [&](const AskMissing& asked) { questions_.push_back({rank, asked, waits_.now()}); },
          [&](const DeclareSet& set) { waits_.declare_set(set.id, set.ranks); },
          [&](const ForgetSet& removed) {
            waits_.forget_set(removed.set.id, removed.set.ranks);
            store_.erase(removed.key_prefix);
          },
          [&](const ReportInterruption& report) {
            callbacks_.report(server_event::Interrupted{worker, report.operation});
          },
          [&](const ReportState& report) {
            callbacks_.report(server_event::HoldsState{worker, report.has_committed});
          },
          // The server handles these four itself.
          [](const Warning&) {}, [](const ControlTimeline&) {}, [](const TimelineEvents&) {},
          [](const ReadClock&) {},
          [](const TimeOut&) {},  // It was sent before the Welcome arrived.
          [](const Join&) { throw Error(ErrorKind::kProtocol, "it joined twice"); },
          [](const AgentHello&) { throw Error(ErrorKind::kProtocol, "it is no agent"); },
          [&](const auto& ending) { this->on(rank, ending); }},
      message);
}

void Generation::broadcast(const ServerMessage& message) {
  for (const Member& member : members_) {
    if (member.connection) callbacks_.send(*member.connection, message);
  }
}

void Generation::advance(Clock::duration elapsed, bool has_bystanders) {
  if (has_failed_) return;
  waits_.advance(elapsed);
  // A rank that has shut down may still be saving the result.
  const auto lives_on = [](const Member& member) { return member.has_left && !member.has_exited; };
  if (has_bystanders || std::ranges::any_of(members_, lives_on)) waits_.note_bystander();
  answer_questions();
  if (shutdown_) {
    if (waits_.now() - shutdown_->time >= kStacksPatience) finish_shutdown();
  } else if (auto report = inspector_.inspect(waits_); !report) {
    report_straggler();
  } else if (report->cause.empty()) {
    callbacks_.report(server_event::Notice{LogLevel::kWarning, report->text});
  } else {
    begin_shutdown(std::move(*report));
  }
}

// The stacks are taken first, since the failure ends every wait.
void Generation::begin_shutdown(StallReport report) {
  shutdown_ = Shutdown{std::move(report), waits_.now()};
  for (const auto& [connection, rank] : rank_of_) {
    shutdown_->awaited.insert(rank);
    shutdown_->stacks[rank] = "none: it has not answered";
  }
  broadcast(AskStacks{});
}

void Generation::on(int rank, const Stacks& stacks) {
  if (!shutdown_ || has_failed_) return;
  shutdown_->stacks[rank] = stacks.text;
  shutdown_->awaited.erase(rank);
  if (shutdown_->awaited.empty()) finish_shutdown();
}

void Generation::finish_shutdown() {
  const std::optional<Shutdown> shutdown = std::exchange(shutdown_, std::nullopt);
  if (!shutdown) return;
  std::string text = shutdown->report.text + '\n' + list_stacks(shutdown->stacks);
  text.pop_back();
  callbacks_.report(server_event::Notice{LogLevel::kError, std::move(text)});
  fail(Fault::kStall, shutdown->report.cause, shutdown->report.culprits);
}

void Generation::report_straggler() {
  const auto straggler = usage_.find_straggler(waits_);
  if (!straggler) return;
  callbacks_.report(server_event::Notice{
      LogLevel::kWarning,
      fmt::format("{} is a straggler: it has kept the other ranks waiting for {:.0f}% of the last "
                  "{} s. `horovodrun --status` shows how each rank spends its time.",
                  describe(straggler->rank), 100 * straggler->share,
                  std::chrono::round<std::chrono::seconds>(straggler->span).count()),
      fmt::format("straggler {}", members_[straggler->rank].worker)});
}

void Generation::answer_questions() {
  std::erase_if(questions_, [this](const Question& question) {
    const auto is_current = [&](const WaitTable::Row& row) {
      return row.has_left || row.last_heard > question.time;
    };
    const bool is_overdue = waits_.now() - question.time >= kHeartbeatPatience;
    if (!is_overdue && !std::ranges::all_of(waits_.rows(), is_current)) return false;
    const auto& [answer_key, process_set, key] = question.asked;
    if (const auto connection = members_[question.rank].connection) {
      callbacks_.send(*connection,
                      Value{answer_key, encode_record(waits_.find_missing(process_set, key))});
    }
    return true;
  });
}

void Generation::add_to(WorkerStates& worker_states) const {
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    const WaitTable::Row& row = waits_.rows()[rank];
    WorkerState entry{.stage = stage_of(row),
                      .awaited = row.awaited,
                      .finished_count = row.finished_count,
                      .last_finished = {row.last_finished.begin(), row.last_finished.end()},
                      .recent = usage_.recent(rank)};
    for (const QueueActivity& queue : row.activity) entry.pending_count += queue.pending_count;
    // A worker that has left this generation may be in another.
    const auto [known, is_new] = worker_states.workers.try_emplace(members_[rank].worker, entry);
    if (!is_new && !row.has_left) known->second = std::move(entry);
  }
  for (OpenOperation& operation : waits_.open_operations()) {
    for (const int rank : std::exchange(operation.waiting, {})) {
      std::vector<OpenOperation>& open = worker_states.workers[members_[rank].worker].open;
      if (open.size() < kMaxOpenPerWorker) open.push_back(operation);
    }
  }
  if (worker_states.deadlock.empty())
    worker_states.deadlock = explain_deadlock(waits_, kDeadlockAge);
}

bool Generation::connection_lost(int rank) {
  disconnect(rank);
  if (!has_ended_) first_to_leave_ = first_to_leave_.value_or(rank);
  if (vanished_) return false;
  vanished_ = rank;
  return true;
}

void Generation::blame_vanished() {
  if (!vanished_) return;
  rank_lost(*vanished_, Fault::kVanished, "lost its connection to the job without shutting down");
}

void Generation::rank_lost(int rank, Fault fault, const std::string& how) {
  members_[rank].has_exited |= fault == Fault::kGone;
  if (members_[rank].has_left) return;
  fail(fault, fmt::format("{} {}", describe(rank), how), {rank});
}

void Generation::on(int rank, const Depart& departure) {
  if (!std::exchange(has_ended_, true)) first_to_leave_ = first_to_leave_.value_or(rank);
  if (has_failed_) return;
  const PeerLeft left{rank, departure.progress};
  if (progress_told_.insert(departure.progress).second) return broadcast(left);
  untold_departures_.push_back(left);
  tell_departures_to_voters();
}

// Ranks that vote on a new process set must know of every departure, since it may be a member's.
void Generation::tell_departures_to_voters() {
  if (!store_.has_open_vote()) return;
  for (const PeerLeft& left : std::exchange(untold_departures_, {})) broadcast(left);
}

void Generation::on(int rank, const Leave& leave) {
  Member& member = members_[rank];
  const auto connection = member.connection;
  member.has_left = true;
  disconnect(rank);
  on(rank, Depart{leave.progress});
  // This comes last, since a rank that hosts this server may exit as soon as it has the answer.
  if (connection) callbacks_.send(*connection, LeaveAck{});
}

void Generation::on(int rank, const ReportFailure& report) {
  std::vector<int> ranks{rank};
  for (const int peer : report.unconnected) {
    if (peer >= std::ssize(members_)) throw Error(ErrorKind::kProtocol, "it has no such peer");
    ranks.push_back(peer);
  }
  fail(Fault::kReported, fmt::format("{} {}", describe(rank), report.cause), ranks);
}

void Generation::on(int rank, const ReportBrokenLink& report) {
  if (report.peer >= std::ssize(members_)) throw Error(ErrorKind::kProtocol, "it has no such peer");
  if (!members_[report.peer].connection) return;
  const auto [first, second] = std::minmax(rank, report.peer);
  fail(Fault::kLink,
       fmt::format("the link between {} and {} has carried nothing for {} s, though both are "
                   "alive. Check the network between these two hosts",
                   describe(first), describe(second), members_[rank].silence_seconds),
       {first, second});
}

// A failure is broadcast even after a clean departure, since agreed batches may still be running.
void Generation::fail(Fault fault, std::string cause, const std::vector<int>& ranks) {
  if (!std::exchange(has_ended_, true) && !first_to_leave_ && !ranks.empty()) {
    first_to_leave_ = ranks.front();
  }
  if (std::exchange(has_failed_, true)) return;
  // Such a rank accepts no connection, which its peers see only as silence.
  const auto lacking = std::ranges::find_if(members_, &Member::lacks_descriptors);
  if (lacking != members_.end() && cause.find("ulimit") == std::string::npos) {
    cause += fmt::format(
        ". Most likely, that is because {} has run out of file descriptors; raise its ulimit -n",
        describe(static_cast<int>(lacking - members_.begin())));
  }
  broadcast(JobFailed{cause});
  server_event::Failed failed{fault, cause};
  for (const int rank : ranks) failed.workers.push_back(members_[rank].worker);
  callbacks_.report(std::move(failed));
}

void Generation::disconnect(int rank) {
  if (const auto connection = std::exchange(members_[rank].connection, std::nullopt)) {
    rank_of_.erase(*connection);
  }
  waits_.remove(rank);
}

}  // namespace hvd
