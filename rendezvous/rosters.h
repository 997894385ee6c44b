// The rosters of one launch: that of all its ranks, and one for each subset that forms a job.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "rendezvous/roster.h"

namespace hvd {

// The methods are those of Roster, with ranks as the launcher numbers them.
class Rosters {
 public:
  Rosters(int size, Roster::Send send);

  void receive(ConnectionId from, const RankMessage& message);
  bool connection_lost(ConnectionId connection);
  void blame_vanished();
  void rank_exited(int rank, const std::string& host, const std::string& how);
  bool has_members() const;
  // In the job that `rank` joined last.
  std::optional<int> first_to_leave(int rank) const;

 private:
  using Members = std::vector<int>;
  struct Exit {
    int rank;
    std::string host;
    std::string how;
  };

  void note_join(const Join& join);
  bool is_subset(const Members& members) const;
  Roster& roster_for(const Members& members);
  static void tell(Roster& roster, const Members& members, const Exit& exit);

  int size_;
  Roster::Send send_;
  Roster everybody_;
  std::map<Members, Roster> subsets_;
  std::unordered_map<ConnectionId, Roster*> roster_of_;
  std::unordered_map<int, const Members*> last_subset_;  // Absent if that was everybody.
  std::vector<Exit> exits_;                              // For subsets that have yet to form.
};

}  // namespace hvd
