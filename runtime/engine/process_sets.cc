#include "runtime/engine/process_sets.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "backends/choose.h"
#include "common/wire.h"
#include "runtime/gpu/gpu_context.h"
#include "runtime/negotiation/round_message.h"

namespace hvd {

struct SetProgress {
  std::uint64_t serial = 0;
  std::uint64_t rounds = 0;
};
static auto fields_of(SetProgress& it) { return std::tie(it.serial, it.rounds); }

namespace {

// Sets that only their members know of have ids and serials apart from the others.
constexpr int kFirstIdAmongMembers = 1'000'000;
constexpr std::uint64_t kFirstSerialAmongMembers = std::uint64_t{1} << 48;

Error invalid(const std::string& message) { return {ErrorKind::kInvalidArgument, message}; }

// Waits for every member. All get the same error if their terms differ.
void agree(const ProcessSet& set, std::string terms) {
  Operation agreement{.description = {.scope = "process sets",
                                      .name = "change",
                                      .kind = Collective::kAgreement,
                                      .terms = std::move(terms)}};
  try {
    set.engine->run(agreement);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kMismatch) throw;
    throw invalid(
        fmt::format("every rank must make the same changes to process sets. {}", error.what()));
  }
}

std::vector<int> number_hosts(const std::vector<int>& ranks, const Session* session) {
  std::map<int, int> numbers;
  std::vector<int> hosts;
  for (const int rank : ranks) {
    const int host = session == nullptr ? 0 : session->welcome().host_of_rank[rank];
    hosts.push_back(numbers.emplace(host, numbers.size()).first->second);
  }
  return hosts;
}

void tell(const ProcessSet& set, const GenerationEnd& ending) {
  if (!set.engine) return;
  if (ending.follows_departure) return set.engine->fail_unless_ending(ending.error);
  if (!ending.progress) return set.engine->fail(ending.error);
  for (const SetProgress& progress : decode_record<std::vector<SetProgress>>(*ending.progress)) {
    if (progress.serial == set.serial) set.engine->fail_after(progress.rounds, ending.error);
  }
}

}  // namespace

ProcessSets::ProcessSets(Group world, const Settings& settings, Timeline& timeline, GpuContext& gpu,
                         const InterruptCheck& check)
    : everybody_(std::move(world)), settings_(settings), timeline_(&timeline), gpu_(&gpu) {
  world_ = connect(0, 0, everybody_.members, check);
  register_set(world_);
}

std::shared_ptr<const ProcessSet> ProcessSets::find(int id) {
  if (id == 0) return world_;
  const std::scoped_lock lock(mutex_);
  if (const auto found = sets_.find(id); found != sets_.end()) return found->second;
  throw invalid(fmt::format("process set {} does not exist, or has not been registered", id));
}

int ProcessSets::add(std::vector<int> ranks) {
  const std::scoped_lock change(change_mutex_);
  std::ranges::sort(ranks);
  // Agree before checking the list, so that a rank with a bad list leaves nobody waiting.
  agree(*world_, fmt::format("adding [{}]", fmt::join(ranks, ", ")));
  check_ranks(ranks);
  if (const auto same = find_same(ranks, false)) {
    throw invalid(fmt::format(
        "cannot add a duplicate process set: the process set [{}] is a duplicate of set {}",
        fmt::join(ranks, ", "), *same));
  }
  const int id = free_ids_.empty() ? next_id_++ : free_ids_.front();
  if (!free_ids_.empty()) free_ids_.pop_front();
  connect_or_fail_job(id, next_serial_++, std::move(ranks), [this] {
    const std::scoped_lock lock(mutex_);
    if (!endings_.empty()) throw Error(endings_.front().error);
  });
  agree(*world_, "having added a set");
  return id;
}

int ProcessSets::add_among_members(std::vector<int> ranks) {
  const std::scoped_lock change(change_mutex_);
  std::ranges::sort(ranks);
  check_ranks(ranks);
  if (!std::ranges::binary_search(ranks, everybody_.rank)) {
    throw invalid(fmt::format("rank {} is not a member of the process set [{}]", everybody_.rank,
                              fmt::join(ranks, ", ")));
  }
  if (ranks == everybody_.members) return 0;
  if (const auto same = find_same(ranks, true)) return *same;
  const InterruptCheck check = [this, &ranks] {
    const std::scoped_lock lock(mutex_);
    for (const GenerationEnd& ending : endings_) {
      const bool concerns_us = is_stopping_ || !ending.progress ||
                               std::ranges::binary_search(ranks, ending.departed_rank);
      if (concerns_us) throw Error(ending.error);
    }
  };
  // The first member chooses an id that no other rank can choose, and the vote tells the others.
  std::string proposal;
  if (ranks.front() == everybody_.rank) {
    proposal =
        encode_record(kFirstIdAmongMembers + (sets_led_++ * everybody_.size()) + ranks.front());
  }
  const std::string key = fmt::format("set of/{}", fmt::join(ranks, ","));
  const auto id = decode_record<std::int64_t>(
      everybody_.session->vote(key, static_cast<int>(ranks.size()), proposal, check));
  if (id > std::numeric_limits<int>::max()) throw invalid("the job has too many process sets");
  connect_or_fail_job(static_cast<int>(id), kFirstSerialAmongMembers + id, ranks, check);
  return static_cast<int>(id);
}

// A failure ends the job, since the other members may be waiting for us in any stage of their
// set-up.
void ProcessSets::connect_or_fail_job(int id, std::uint64_t serial, std::vector<int> ranks,
                                      const InterruptCheck& check) {
  try {
    register_set(connect(id, serial, std::move(ranks), check));
  } catch (const Error& error) {
    if (everybody_.session != nullptr && error.kind() != ErrorKind::kShutDown) {
      everybody_.session->report_failure(
          fmt::format("could not add a process set: {}", error.what()));
    }
    throw;
  }
}

void ProcessSets::check_ranks(const std::vector<int>& ranks) const {
  const std::string list = fmt::format("the process set [{}]", fmt::join(ranks, ", "));
  if (ranks.empty() || ranks.front() < 0 || ranks.back() >= everybody_.size()) {
    throw invalid(fmt::format("{} is invalid: it must hold some of the ranks 0 to {}", list,
                              everybody_.size() - 1));
  }
  if (const auto twice = std::ranges::adjacent_find(ranks); twice != ranks.end()) {
    throw invalid(fmt::format("{} is invalid: it holds rank {} twice", list, *twice));
  }
}

std::optional<int> ProcessSets::find_same(const std::vector<int>& ranks, bool is_among_members) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, set] : sets_) {
    if (set->members.ranks == ranks && (id >= kFirstIdAmongMembers) == is_among_members) return id;
  }
  return std::nullopt;
}

Group ProcessSets::group_of(const ProcessSet& set) const {
  return everybody_.subgroup(std::to_string(set.serial), set.members.ranks);
}

std::shared_ptr<ProcessSet> ProcessSets::connect(int id, std::uint64_t serial,
                                                 std::vector<int> ranks,
                                                 const InterruptCheck& check) {
  auto set =
      std::make_shared<ProcessSet>(ProcessSet{id, serial, {std::move(ranks), everybody_.rank, id}});
  if (!set->members.own_index()) return set;

  Session* session = everybody_.session;
  set->members.hosts = number_hosts(set->members.ranks, session);
  BackendChoice choice;
  if (session == nullptr) {
    choice.backend = make_solo_backend();
  } else {
    choice =
        choose_backend(group_of(*set), settings_.tuning.allow_shared_memory, merge_messages, check);
    if (id != 0 && set->members.own_index() == 0) session->declare_set(id, set->members.ranks);
    settings_.log_verbose(set->members.own_index() == 0,
                          fmt::format("CPU tensors{} go through {}{}{}",
                                      id == 0 ? "" : fmt::format(" of process set {}", id),
                                      choice.backend->traits().name,
                                      choice.refusal.empty() ? "" : ", because ", choice.refusal));
  }
  const Recorder recorder(*timeline_, id, choice.backend->traits().name);
  set->engine = std::make_shared<Engine>(std::move(choice.backend), set->members, settings_.tuning,
                                         recorder, session, *gpu_);
  return set;
}

void ProcessSets::register_set(const std::shared_ptr<const ProcessSet>& set) {
  const std::scoped_lock lock(mutex_);
  sets_[set->id] = set;
  for (const GenerationEnd& ending : endings_) tell(*set, ending);
}

void ProcessSets::remove(int id) {
  const std::scoped_lock change(change_mutex_);
  if (id >= kFirstIdAmongMembers && find(id))
    throw invalid("a set that its members made cannot be removed");
  agree(*world_, fmt::format("removing set {}", id));
  if (id == 0) throw invalid("the global process set cannot be removed");
  const std::shared_ptr<const ProcessSet> set = find(id);
  if (set->engine) {
    const Error removed = invalid(fmt::format("process set {} has been removed", id));
    // After sealing, the round of this agreement is the set's last, and every member finishes it.
    set->engine->seal(removed);
    agree(*set, "being removed");
    set->engine->stop(
        Error(ErrorKind::kMismatch,
              fmt::format("{} before all its members had started this operation", removed.what())));
  }
  // Agree before closing: to a member that has not yet stopped, a closed connection looks like a
  // failure.
  agree(*world_, "having removed a set");
  if (set->engine) {
    set->engine->close();
    gpu_->drain();
    gpu_->communicators().close(id);
    gpu_->watchdog().forget(id);
  }
  if (everybody_.session != nullptr && set->members.own_index() == 0) {
    everybody_.session->forget_set({{id, set->members.ranks}, group_of(*set).name + "/"});
  }
  free_ids_.push_back(id);
  const std::scoped_lock lock(mutex_);
  sets_.erase(id);
}

void ProcessSets::on_generation_end(const GenerationEnd& ending) {
  const std::scoped_lock lock(mutex_);
  endings_.push_back(ending);
  for (const auto& [id, set] : sets_) tell(*set, ending);
}

Activity ProcessSets::activity() {
  Activity activity;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, set] : sets_) {
    if (set->engine) activity.emplace_back(set->engine->activity()).process_set = id;
  }
  return activity;
}

std::vector<QueueUsage> ProcessSets::usage() {
  std::vector<QueueUsage> usage;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, set] : sets_) {
    if (set->engine) usage.emplace_back(set->engine->usage()).process_set = id;
  }
  return usage;
}

std::vector<int> ProcessSets::find_missing(const OperationQueue& queue,
                                           const Operation& operation) {
  const auto set = set_of(queue);
  const auto is_unmatched = [&] { return set && set->engine->is_unmatched(operation); };
  if (everybody_.session == nullptr || !is_unmatched()) return {};
  std::vector<int> missing = everybody_.session->find_missing(set->id, key_of(operation));
  // If it has run meanwhile, the ranks that have finished it look as if they had not started it.
  if (!is_unmatched()) return {};
  std::erase(missing, everybody_.rank);
  return missing;
}

std::string ProcessSets::find_demand_beside(const OperationQueue& queue,
                                            const Operation& operation) {
  const auto own = set_of(queue);
  if (!own || !own->engine->is_unmatched(operation)) return "";
  for (const auto& set : members_only()) {
    if (set == own) continue;
    std::string name = set->engine->find_demand_by(own->members.ranks);
    if (!name.empty()) return name;
  }
  return "";
}

std::string ProcessSets::stop() {
  const Error cause(ErrorKind::kShutDown, "Horovod has been shut down on this rank");
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  // Stop the engines first, which ends an add() or remove() that another thread is blocked in.
  for (const auto& set : members_only()) set->engine->stop(cause);
  on_generation_end({cause, encode_record(std::vector<SetProgress>())});
  const std::scoped_lock change(change_mutex_);
  std::vector<SetProgress> progress;
  for (const auto& set : members_only())
    progress.push_back({set->serial, set->engine->stop(cause)});
  return encode_record(progress);
}

void ProcessSets::close() {
  for (const auto& set : members_only()) set->engine->close();
}

std::vector<std::shared_ptr<const ProcessSet>> ProcessSets::members_only() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<const ProcessSet>> sets;
  for (const auto& [id, set] : sets_) {
    if (set->engine) sets.push_back(set);
  }
  return sets;
}

// Returns null for the queue of sends and receives.
std::shared_ptr<const ProcessSet> ProcessSets::set_of(const OperationQueue& queue) {
  for (const auto& set : members_only()) {
    if (set->engine.get() == &queue) return set;
  }
  return nullptr;
}

}  // namespace hvd
