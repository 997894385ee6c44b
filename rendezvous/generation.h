// One generation of a job: the ranks that joined together, from then until all have left. It is a
// state machine without I/O.
//
// A generation ends with its first departure or failure, and remembers the first cause.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "rendezvous/events.h"
#include "rendezvous/health/stall_inspector.h"
#include "rendezvous/messages.h"

namespace hvd {

// The key-value store of one generation, without I/O. A reader waits until its key appears.
class Store {
 public:
  using Reply = std::function<void(int rank, const Value& value)>;

  explicit Store(Reply reply) : reply_(std::move(reply)) {}

  void put(const Put& request);
  void get(int rank, const Get& request);
  void vote(int rank, const Vote& request);
  void erase(std::string_view key_prefix);
  bool has_open_vote() const { return open_votes_ > 0; }

 private:
  struct Entry {
    bool present = false;
    int votes = 0;
    std::string value;
    std::vector<int> readers;
  };

  void publish(const std::string& key, Entry& entry);

  Reply reply_;
  std::map<std::string, Entry, std::less<>> entries_;
  int open_votes_ = 0;
};

struct JoiningWorker {
  ConnectionId connection = 0;
  int worker = 0;
  Join join;
};

class Generation {
 public:
  // Sends a Welcome to each of the joining workers. Their order gives their ranks.
  Generation(std::uint64_t number, const std::vector<JoiningWorker>& joiners,
             RendezvousCallbacks callbacks);
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;

  std::optional<int> rank_of(ConnectionId connection) const;
  std::optional<ConnectionId> connection_of(int rank) const { return members_.at(rank).connection; }
  bool has_members() const { return !rank_of_.empty(); }
  // The worker that left first. A rank that has rejoined for the next generation does not count.
  std::optional<int> first_to_leave() const;
  void note_return(int rank);

  // Throws an Error of kind kProtocol for a message that a member may not send.
  void serve(int rank, const RankMessage& message);
  void broadcast(const ServerMessage& message);
  // `has_bystanders` tells that the launch has live workers outside this generation.
  void advance(Clock::duration elapsed, bool has_bystanders);
  void add_to(WorkerStates& worker_states) const;

  // Returns whether this is the first rank to disconnect without a Leave.
  bool connection_lost(int rank);
  void blame_vanished();
  // `how` continues the sentence "rank 2 on node1 ...". Does nothing if the rank has sent a Leave.
  void rank_lost(int rank, Fault fault, const std::string& how);

 private:
  struct Member {
    int worker = 0;
    std::string host;
    int silence_seconds = 0;
    std::optional<ConnectionId> connection;
    bool has_left = false;
    bool has_exited = false;
    bool lacks_descriptors = false;
  };
  // A stall that ends the job, once the ranks have sent their stacks.
  struct Shutdown {
    StallReport report;
    Clock::duration time{};
    std::set<int> awaited;
    std::map<int, std::string> stacks;  // By rank.
  };
  struct Question {
    int rank = 0;
    AskMissing asked;
    Clock::duration time{};
  };

  void on(int rank, const Depart& departure);
  void on(int rank, const Leave& leave);
  void on(int rank, const ReportFailure& report);
  void on(int rank, const ReportBrokenLink& report);
  void on(int rank, const Stacks& stacks);

  void answer_questions();
  void begin_shutdown(StallReport report);
  void finish_shutdown();
  void report_straggler();
  void tell_departures_to_voters();
  void fail(Fault fault, std::string cause, const std::vector<int>& ranks);
  void disconnect(int rank);
  std::string describe(int rank) const { return describe_rank(rank, members_[rank].host); }

  RendezvousCallbacks callbacks_;
  std::vector<Member> members_;
  std::unordered_map<ConnectionId, int> rank_of_;
  Store store_;
  WaitTable waits_;
  StallInspector inspector_;
  UsageTable usage_;
  std::optional<Shutdown> shutdown_;
  std::vector<Question> questions_;
  std::optional<int> first_to_leave_;
  std::optional<int> vanished_;
  std::set<std::string> progress_told_;
  std::vector<PeerLeft> untold_departures_;
  bool has_ended_ = false;
  bool has_failed_ = false;
};

}  // namespace hvd
