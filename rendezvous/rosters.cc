#include "rendezvous/rosters.h"

#include <algorithm>
#include <utility>

#include "common/error.h"

namespace hvd {

Rosters::Rosters(int size, Roster::Send send)
    : size_(size), send_(std::move(send)), everybody_(size, send_) {}

void Rosters::receive(ConnectionId from, const RankMessage& message) {
  Roster*& roster = roster_of_[from];
  if (roster == nullptr) {
    const auto* join = std::get_if<Join>(&message);
    if (join != nullptr && !is_subset(join->members)) {
      roster_of_.erase(from);
      throw Error(ErrorKind::kProtocol, "it names ranks that were not launched");
    }
    roster = join == nullptr || join->members.empty() ? &everybody_ : &roster_for(join->members);
    if (join != nullptr) note_join(*join);
  }
  roster->receive(from, message);
}

bool Rosters::connection_lost(ConnectionId connection) {
  const auto entry = roster_of_.extract(connection);
  return entry && entry.mapped()->connection_lost(connection);
}

void Rosters::blame_vanished() {
  everybody_.blame_vanished();
  for (auto& [members, roster] : subsets_) roster.blame_vanished();
}

void Rosters::rank_exited(int rank, const std::string& host, const std::string& how) {
  everybody_.rank_exited(rank, host, how);
  const Exit& exit = exits_.emplace_back(Exit{rank, host, how});
  for (auto& [members, roster] : subsets_) tell(roster, members, exit);
}

bool Rosters::has_members() const {
  return everybody_.has_members() || std::ranges::any_of(subsets_, [](const auto& entry) {
           return entry.second.has_members();
         });
}

std::optional<int> Rosters::first_to_leave(int rank) const {
  const auto subset = last_subset_.find(rank);
  if (subset == last_subset_.end()) return everybody_.first_to_leave();
  const Members& members = *subset->second;
  if (const auto member = subsets_.at(members).first_to_leave()) return members[*member];
  return std::nullopt;
}

void Rosters::note_join(const Join& join) {
  if (join.members.empty()) {
    last_subset_.erase(join.rank);
  } else if (std::cmp_less(join.rank, join.members.size())) {
    last_subset_[join.members[join.rank]] = &subsets_.find(join.members)->first;
  }
}

bool Rosters::is_subset(const Members& members) const {
  return std::ranges::all_of(members, [this](int rank) { return rank < size_; });
}

Roster& Rosters::roster_for(const Members& members) {
  const auto [entry, is_new] =
      subsets_.try_emplace(members, static_cast<int>(members.size()), send_);
  if (is_new) {
    for (const Exit& exit : exits_) tell(entry->second, members, exit);
  }
  return entry->second;
}

void Rosters::tell(Roster& roster, const Members& members, const Exit& exit) {
  const auto member = std::find(members.begin(), members.end(), exit.rank);
  if (member == members.end()) return;
  roster.rank_exited(static_cast<int>(member - members.begin()), exit.host, exit.how);
}

}  // namespace hvd
