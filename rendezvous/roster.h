// Who is in the job, as a state machine without I/O: messages in, messages out.
//
// A generation forms when every rank has joined, and ends with its first departure or failure.
// When all have joined again the next one forms, with an empty store.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "rendezvous/messages.h"
#include "rendezvous/store.h"

namespace hvd {

using ConnectionId = std::uint64_t;

class Roster {
 public:
  using Send = std::function<void(ConnectionId to, const ServerMessage& message)>;

  Roster(int size, Send send);
  Roster(const Roster&) = delete;
  Roster& operator=(const Roster&) = delete;

  // Throws an Error of kind kProtocol for a message that its sender may not send.
  void receive(ConnectionId from, const RankMessage& message);

  // Returns true if a member vanished without a goodbye. Its exit status would explain more, so
  // the caller gives rank_exited() a moment to arrive, and then calls blame_vanished().
  bool connection_lost(ConnectionId connection);
  void blame_vanished();

  void rank_exited(int rank, const std::string& host, const std::string& how);

  bool has_members() const { return !rank_of_.empty(); }
  std::optional<int> first_to_leave() const { return first_to_leave_; }

 private:
  struct Applicant {
    ConnectionId connection;
    Join join;
  };
  struct Member {
    std::string host;
    std::optional<ConnectionId> connection;
    bool said_goodbye = false;
  };

  void apply(ConnectionId from, const Join& join);
  std::optional<std::string> objection_to(const Join& join) const;
  void form_generation();
  void name_the_missing(const TimeOut& timeout);
  void refuse_applicants(const std::string& cause);
  std::map<int, Applicant> take_applicants();
  void withdraw(ConnectionId connection);

  void serve(int rank, const RankMessage& message);
  void leave(int rank, const Leave& goodbye);
  void fail(int rank, const std::string& cause);
  void disconnect(int rank);
  void send_to_members(const ServerMessage& message);

  int size_;
  Send send_;
  std::map<int, Applicant> applicants_;                 // By rank.
  std::unordered_map<ConnectionId, int> claimed_rank_;  // Of each applicant.
  std::optional<std::string> first_exit_;

  // The current generation.
  std::uint64_t generations_formed_ = 0;
  std::vector<Member> members_;
  std::unordered_map<ConnectionId, int> rank_of_;
  Store store_;
  std::optional<int> first_to_leave_;
  std::optional<int> vanished_;
  std::set<std::string> progress_told_;
  bool has_ended_ = false;
  bool has_failed_ = false;
};

}  // namespace hvd
