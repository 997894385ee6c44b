// The roster and its store, as state machines.
#include "rendezvous/roster.h"

#include <fmt/format.h>

#include <catch2/catch.hpp>

#include "support/local_job.h"

namespace hvd::testing {
namespace {

using Catch::Matchers::Contains;

std::string show(const Welcome& welcome) {
  return fmt::format("welcome {} to {} as {}", welcome.generation,
                     fmt::join(welcome.host_names, ","), fmt::join(welcome.host_of_rank, ","));
}
std::string show(const Value& value) { return value.key + "=" + value.value; }
std::string show(const PeerLeft& left) {
  return fmt::format("{} left at {}", left.rank, left.progress);
}
std::string show(const JobFailed& failed) { return "failed: " + failed.cause; }
std::string show(const Farewell& /*farewell*/) { return "farewell"; }
std::string show(const auto& /*other*/) { return "something else"; }

// A job of three, in which rank r usually has the connection r.
class RosterFixture {
 protected:
  Roster& roster() { return roster_; }

  void join(ConnectionId connection, int rank) { roster_.receive(connection, Join{rank, 3, "n"}); }
  void join_all() {
    for (int rank = 0; rank < 3; ++rank) join(rank, rank);
    inboxes_.clear();
  }
  // What the connection has been sent since the last call.
  std::string news(ConnectionId connection) {
    return fmt::format("{}", fmt::join(std::exchange(inboxes_[connection], {}), "; "));
  }

 private:
  std::map<ConnectionId, std::vector<std::string>> inboxes_;
  Roster roster_{{0, 1, 2}, {[this](ConnectionId to, const ServerMessage& message) {
                   std::visit([&](const auto& sent) { inboxes_[to].push_back(show(sent)); },
                              message);
                 }}};
};

TEST_CASE_METHOD(RosterFixture, "the last to join welcomes all, with hosts in the order of ranks") {
  roster().receive(0, Join{2, 3, "z"});
  roster().receive(1, Join{1, 3, "a"});
  CHECK(news(0).empty());
  roster().receive(2, Join{0, 3, "z"});
  for (const ConnectionId each : {0, 1, 2}) CHECK(news(each) == "welcome 0 to z,a as 0,1,0");
}

TEST_CASE_METHOD(RosterFixture, "a rank that has given up is not welcomed before its goodbye") {
  join(0, 0);
  join(1, 1);
  roster().receive(1, ReportFailure{"gave up"});
  join(2, 2);
  roster().receive(1, Leave{});
  CHECK(news(0).empty());
  CHECK(news(1) == "farewell");
}

TEST_CASE_METHOD(RosterFixture, "a false claim is refused, and costs the others nothing") {
  join(0, 0);
  roster().receive(7, Join{1, 4, "n"});
  CHECK_THAT(news(7), Contains("rank 1 of 4, but the job has 3"));
  join(8, 3);
  CHECK_THAT(news(8), Contains("rank 3 of 3"));
  join(9, 0);
  CHECK_THAT(news(9), Contains("another process is rank 0"));
  CHECK_FALSE(roster().connection_lost(9));

  join(1, 1);
  join(2, 2);
  CHECK(news(0) == "welcome 0 to n as 0,0,0");

  join(10, 0);
  CHECK_THAT(news(10), Contains("another process is rank 0"));
  roster().receive(10, ReportFailure{"gave up"});
  roster().receive(10, Leave{});
  CHECK(news(0).empty());
}

TEST_CASE_METHOD(RosterFixture,
                 "one connection cannot join twice, or use the store before joining") {
  CHECK(error_of([&] { roster().receive(0, Get{"key"}); }).kind() == ErrorKind::kProtocol);
  join(0, 0);
  CHECK(error_of([&] { join(0, 1); }).kind() == ErrorKind::kProtocol);
  join(1, 1);
  join(2, 2);
  CHECK(error_of([&] { join(0, 0); }).kind() == ErrorKind::kProtocol);
}

TEST_CASE_METHOD(RosterFixture, "an applicant that leaves or is lost frees its rank") {
  join(7, 0);
  join(8, 1);
  roster().receive(7, Leave{});
  CHECK_FALSE(roster().connection_lost(8));
  join(2, 2);
  CHECK(news(7) == "farewell");
  join(0, 0);
  CHECK_FALSE(roster().connection_lost(7));
  join(1, 1);
  CHECK(news(2) == "welcome 0 to n as 0,0,0");
}

TEST_CASE_METHOD(RosterFixture, "settings that differ are shown to all, who may then try again") {
  for (int rank = 0; rank < 3; ++rank) {
    roster().receive(10 + rank, Join{rank, 3, "n", rank == 2 ? "B=2" : "B=1"});
  }
  for (const ConnectionId each : {10, 11, 12}) {
    CHECK_THAT(news(each), Contains("rank 0 has B=1, but rank 2 has B=2"));
  }
  for (int rank = 0; rank < 3; ++rank) join(rank, rank);
  CHECK(news(0) == "welcome 0 to n as 0,0,0");
}

TEST_CASE_METHOD(RosterFixture, "a rank that exits before joining fails earlier and later joins") {
  join(0, 0);
  roster().rank_exited(2, "n", "exited with status 0");
  roster().rank_exited(0, "n", "exited with status 1");
  join(1, 1);
  for (const ConnectionId each : {0, 1}) {
    CHECK(news(each) == "failed: rank 2 on n exited with status 0, so the job cannot form");
  }
}

TEST_CASE_METHOD(RosterFixture, "one rank's timeout tells all who wait which ranks are missing") {
  join(0, 0);
  join(2, 2);
  roster().receive(2, TimeOut{5});
  for (const ConnectionId each : {0, 2}) {
    CHECK_THAT(news(each), Contains("timed out after 5 s waiting for rank 1 to call init"));
  }
}

TEST_CASE_METHOD(RosterFixture, "a timeout that crosses its welcome is void") {
  join_all();
  roster().receive(2, TimeOut{5});
  CHECK(news(2).empty());
}

TEST_CASE_METHOD(RosterFixture, "a reader gets a value whether it asks before or after the put") {
  join_all();
  roster().receive(1, Get{"key"});
  roster().receive(0, Put{"other", "x"});
  CHECK(news(1).empty());
  roster().receive(0, Put{"key", "value"});
  roster().receive(2, Get{"key"});
  CHECK(news(0).empty());
  CHECK(news(1) == "key=value");
  CHECK(news(2) == "key=value");
}

TEST_CASE_METHOD(RosterFixture, "a vote ends at its quorum, with the first objection") {
  join_all();
  roster().receive(0, Vote{"v", 3, ""});
  roster().receive(1, Vote{"v", 3, "first"});
  CHECK(news(0).empty());
  roster().receive(2, Vote{"v", 3, "second"});
  CHECK(news(0) == "v=first");
  CHECK(news(1) == "v=first");
}

TEST_CASE_METHOD(RosterFixture, "nothing is sent to a reader that has gone") {
  join_all();
  roster().receive(1, Get{"key"});
  roster().connection_lost(1);
  roster().receive(0, Put{"key", "value"});
  CHECK(news(1).empty());
}

TEST_CASE_METHOD(RosterFixture,
                 "a departure is passed on if its progress is news, and its exit is no failure") {
  join_all();
  roster().receive(1, Leave{"7"});
  CHECK_FALSE(roster().connection_lost(1));
  roster().rank_exited(1, "n", "exited with status 0");
  const bool is_news = GENERATE(true, false);
  roster().receive(2, Leave{is_news ? "6" : "7"});
  CHECK(news(1) == "farewell");
  CHECK(news(2) == "1 left at 7; farewell");
  CHECK(news(0) == (is_news ? "1 left at 7; 2 left at 6" : "1 left at 7"));
  CHECK(roster().first_to_leave() == 1);
}

TEST_CASE_METHOD(RosterFixture, "everybody hears the first failure, and nothing after it") {
  join_all();
  roster().receive(2, ReportFailure{"ran out of memory"});
  roster().rank_exited(1, "n", "was killed");
  roster().receive(2, Leave{"7"});
  CHECK(news(0) == "failed: rank 2 on n ran out of memory");
  CHECK(roster().first_to_leave() == 2);
}

TEST_CASE_METHOD(RosterFixture, "a failure after a departure is passed on too") {
  join_all();
  roster().receive(1, Leave{"7"});
  roster().rank_exited(2, "n", "was killed");
  CHECK(news(0) == "1 left at 7; failed: rank 2 on n was killed");
  CHECK(roster().first_to_leave() == 1);
}

TEST_CASE_METHOD(RosterFixture, "a lost connection is the cause only if no exit status arrives") {
  join_all();
  CHECK(roster().connection_lost(1));
  CHECK_FALSE(roster().connection_lost(2));
  CHECK(news(0).empty());
  CHECK(roster().first_to_leave() == 1);
  SECTION("it arrives") {
    roster().rank_exited(1, "n", "was killed");
    roster().blame_vanished();
    CHECK(news(0) == "failed: rank 1 on n was killed");
  }
  SECTION("it does not") {
    roster().blame_vanished();
    CHECK_THAT(news(0), Contains("failed: rank 1 on n lost its connection"));
  }
}

TEST_CASE_METHOD(RosterFixture, "the next generation inherits neither keys nor failures") {
  join_all();
  roster().receive(0, Put{"key", "old"});
  roster().receive(0, ReportFailure{"broke"});
  roster().receive(0, Leave{});
  join(10, 0);
  roster().receive(1, Leave{});
  join(11, 1);
  CHECK(roster().connection_lost(2));
  CHECK(news(10).empty());
  join(12, 2);
  roster().blame_vanished();
  CHECK_FALSE(roster().connection_lost(0));
  CHECK(roster().first_to_leave() == std::nullopt);

  roster().receive(10, Get{"key"});
  roster().receive(11, Leave{"1"});
  CHECK(news(10) == "welcome 1 to n as 0,0,0; 1 left at 1");
}

}  // namespace
}  // namespace hvd::testing
