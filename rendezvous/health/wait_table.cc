#include "rendezvous/health/wait_table.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "common/error.h"

namespace hvd {
namespace {

constexpr std::size_t kMaxOpenOperations = 64;
constexpr int kPairwise = -1;
// A rank that has been silent for longer may be stopped, as by a debugger.
constexpr std::chrono::seconds kLongestIdleSilence{3};

using QueueId = std::pair<int, bool>;

int set_of(const QueueActivity& queue) { return queue.is_pairwise ? kPairwise : queue.process_set; }
QueueId id_of(const QueueActivity& queue) { return {set_of(queue), queue.is_on_gpu}; }

const QueueActivity* find_queue(const Activity& activity, QueueId id) {
  const auto found = std::ranges::find(activity, id, id_of);
  return found == activity.end() ? nullptr : &*found;
}

// Whether a rank may have started the operation, although its list does not have it.
bool may_have_started(const QueueActivity& queue, const Wait& wait) {
  const bool stands_in = queue.has_joined && wait.kind != "AGREEMENT";
  return stands_in || (queue.is_cut && !queue.waits.empty() && queue.waits.back().key < wait.key);
}

}  // namespace

bool WaitTable::Row::is_blocked() const {
  return std::ranges::any_of(activity, &QueueActivity::is_blocked);
}

const QueueActivity* WaitTable::Row::queue_of(const OpenOperation& operation) const {
  return find_queue(activity, {operation.process_set, operation.is_on_gpu()});
}

WaitTable::WaitTable(int size) : rows_(size), first_seen_(size) {
  std::vector<int>& everybody = sets_[0];
  everybody.resize(size);
  std::iota(everybody.begin(), everybody.end(), 0);
}

void WaitTable::declare_set(int id, std::vector<int> ranks) {
  if (std::ranges::any_of(ranks, [this](int rank) { return rank >= std::ssize(rows_); })) {
    throw Error(ErrorKind::kProtocol, "its process set holds a rank that the job has not");
  }
  sets_[id] = std::move(ranks);
}

void WaitTable::forget_set(int id, const std::vector<int>& ranks) {
  if (const auto set = sets_.find(id); set != sets_.end() && set->second == ranks) sets_.erase(set);
}

void WaitTable::update(int rank, Activity activity, bool is_idle) {
  Row& row = rows_[rank];
  row.is_idle = is_idle;
  row.last_heard = now_;
  if (activity == row.activity) return;
  std::map<WaitId, Clock::duration> seen;
  for (const QueueActivity& queue : activity) {
    for (const Wait& wait : queue.waits) {
      if (wait.peer >= std::ssize(rows_)) {
        throw Error(ErrorKind::kProtocol, "it waits for a rank that the job has not");
      }
      const WaitId id{id_of(queue), wait.ticket};
      const auto earlier = first_seen_[rank].find(id);
      seen[id] = earlier == first_seen_[rank].end() ? now_ : earlier->second;
    }
  }
  first_seen_[rank] = std::move(seen);
  note_finished(row, activity);
  row.activity = std::move(activity);
  last_change_ = now_;
}

void WaitTable::note_finished(Row& row, const Activity& activity) const {
  for (const QueueActivity& queue : activity) {
    if (queue.is_on_gpu) continue;  // Its operations are counted when they are launched.
    const QueueActivity* before = find_queue(row.activity, id_of(queue));
    // A lower count means a new set that reuses the id of a removed one.
    const bool is_same = before != nullptr && before->finished_count <= queue.finished_count;
    const std::uint64_t newly_finished =
        queue.finished_count - (is_same ? before->finished_count : 0);
    row.finished_count += newly_finished;
    const auto named = std::min<std::uint64_t>(newly_finished, queue.last_finished.size());
    row.last_finished.insert(row.last_finished.end(),
                             queue.last_finished.end() - static_cast<std::ptrdiff_t>(named),
                             queue.last_finished.end());
  }
  while (row.last_finished.size() > QueueActivity::kMaxFinished) row.last_finished.pop_front();
}

void WaitTable::remove(int rank) {
  update(rank, {});
  rows_[rank].has_left = true;
}

void WaitTable::advance(Clock::duration elapsed) {
  now_ += elapsed;
  add_awaited_time(elapsed);
  const auto has_gpu_work = [](const QueueActivity& queue) {
    return queue.is_on_gpu && !queue.waits.empty();
  };
  const auto may_go_on = [&](const Row& row) {
    return !row.has_left && (!row.is_idle || now_ - row.last_heard > kLongestIdleSilence ||
                             std::ranges::any_of(row.activity, has_gpu_work));
  };
  if (std::ranges::any_of(rows_, may_go_on)) last_busy_ = now_;
}

// This is sampled, so it also covers GPUs, sends and receives.
void WaitTable::add_awaited_time(Clock::duration elapsed) {
  std::set<int> waiting_sets;
  std::set<int> awaited;
  for (const Row& row : rows_) {
    for (const QueueActivity& queue : row.activity) {
      if (!queue.is_blocked) continue;
      waiting_sets.insert(set_of(queue));
      if (!queue.is_pairwise) continue;
      for (const Wait& wait : queue.waits) awaited.insert(wait.peer);
    }
  }
  for (const auto& [id, members] : sets_) {
    if (waiting_sets.contains(id)) awaited.insert(members.begin(), members.end());
  }
  for (const int rank : awaited) {
    if (!rows_[rank].is_blocked() && !rows_[rank].has_left) rows_[rank].awaited += elapsed;
  }
}

Clock::duration WaitTable::longest_wait() const {
  Clock::duration earliest = now_;
  for (const auto& seen : first_seen_) {
    for (const auto& [id, time] : seen) earliest = std::min(earliest, time);
  }
  return now_ - earliest;
}

Clock::duration WaitTable::standstill() const {
  const auto is_still = [](const Row& row) { return row.has_left || row.is_blocked(); };
  return std::ranges::all_of(rows_, is_still) ? now_ - last_change_ : Clock::duration{};
}

Clock::duration WaitTable::idle_standstill() const {
  Clock::duration confirmed = now_;
  for (const Row& row : rows_) {
    if (!row.has_left) confirmed = std::min(confirmed, row.last_heard);
  }
  return std::clamp(confirmed - last_busy_, Clock::duration{}, standstill());
}

std::vector<OpenOperation> WaitTable::open_operations() const {
  std::map<std::tuple<QueueId, std::uint64_t, int, bool>, OpenOperation> by_key;
  for (int rank = 0; rank < std::ssize(rows_); ++rank) {
    for (const QueueActivity& queue : rows_[rank].activity) {
      // A receive may be posted long before its message is due, and a send long before its receive.
      if (queue.is_pairwise && !queue.is_blocked) continue;
      for (const Wait& wait : queue.waits) {
        if (wait.stage == Wait::Stage::kQueued) continue;  // It waits for no other rank yet.
        OpenOperation& open = by_key[{id_of(queue), wait.key, wait.peer, wait.kind == "SEND"}];
        if (open.waiting.empty()) open = {.wait = wait, .process_set = set_of(queue)};
        open.age = std::max(open.age, now_ - first_seen_[rank].at({id_of(queue), wait.ticket}));
        if (open.waiting.empty() || open.waiting.back() != rank) open.waiting.push_back(rank);
      }
    }
  }
  std::vector<OpenOperation> operations;
  operations.reserve(by_key.size());
  for (auto& [key, open] : by_key) operations.push_back(std::move(open));
  // Ties go to the lowest keys, since even truncated lists show who is missing from those.
  std::ranges::stable_sort(operations, std::greater<>(), &OpenOperation::age);
  operations.resize(std::min(operations.size(), kMaxOpenOperations));
  for (OpenOperation& open : operations) open.missing = find_missing(open);
  return operations;
}

std::vector<int> WaitTable::find_missing(int process_set, std::uint64_t key) const {
  OpenOperation operation{.wait = {.key = key}, .process_set = process_set};
  for (int rank = 0; rank < std::ssize(rows_); ++rank) {
    const QueueActivity* queue = rows_[rank].queue_of(operation);
    if (queue != nullptr && std::ranges::count(queue->waits, key, &Wait::key) > 0) {
      operation.waiting.push_back(rank);
    }
  }
  return find_missing(operation);
}

std::vector<int> WaitTable::find_missing(const OpenOperation& operation) const {
  std::vector<int> missing;
  if (operation.process_set == kPairwise) {
    missing = {operation.wait.peer};
  } else if (const auto members = sets_.find(operation.process_set); members != sets_.end()) {
    std::ranges::set_difference(members->second, operation.waiting, std::back_inserter(missing));
  }
  std::erase_if(missing, [&](int rank) { return !is_missing(rank, operation); });
  return missing;
}

// `rank` should take part in the operation, but does not list it.
bool WaitTable::is_missing(int rank, const OpenOperation& operation) const {
  const QueueActivity* queue = rows_[rank].queue_of(operation);
  const bool is_pairwise = operation.process_set == kPairwise;
  if (!operation.is_on_gpu()) {
    return is_pairwise || queue == nullptr || !may_have_started(*queue, operation.wait);
  }
  if (queue == nullptr) return !rows_[rank].has_left;
  if (!is_pairwise) return queue->finished_count < operation.wait.key;
  return std::ranges::any_of(queue->waits, [&](const Wait& wait) {
    return wait.stage == Wait::Stage::kQueued && wait.peer == operation.waiting.front();
  });
}

}  // namespace hvd
