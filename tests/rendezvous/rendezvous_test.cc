// A rendezvous and its store, as state machines.
#include <fmt/format.h>

#include <catch2/catch.hpp>

#include "rendezvous/rendezvous.h"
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
std::string show(const LeaveAck& /*farewell*/) { return "leave acknowledged"; }
std::string show(const auto& /*other*/) { return "something else"; }

// A job of three, in which rank r usually has the connection r.
class RendezvousFixture {
 protected:
  Rendezvous& rendezvous() { return rendezvous_; }

  void join(ConnectionId connection, int rank) {
    rendezvous_.receive(connection, Join{rank, 3, "n"});
  }
  void join_all() {
    for (int rank = 0; rank < 3; ++rank) join(rank, rank);
    inboxes_.clear();
  }
  // Returns the messages that were sent to the connection since the previous call.
  std::string messages_to(ConnectionId connection) {
    return fmt::format("{}", fmt::join(std::exchange(inboxes_[connection], {}), "; "));
  }

 private:
  std::map<ConnectionId, std::vector<std::string>> inboxes_;
  Rendezvous rendezvous_{{0, 1, 2}, {[this](ConnectionId to, const ServerMessage& message) {
                           std::visit([&](const auto& sent) { inboxes_[to].push_back(show(sent)); },
                                      message);
                         }}};
};

TEST_CASE_METHOD(RendezvousFixture,
                 "the last to join welcomes all, with hosts in the order of ranks") {
  rendezvous().receive(0, Join{2, 3, "z"});
  rendezvous().receive(1, Join{1, 3, "a"});
  CHECK(messages_to(0).empty());
  rendezvous().receive(2, Join{0, 3, "z"});
  for (const ConnectionId each : {0, 1, 2}) CHECK(messages_to(each) == "welcome 0 to z,a as 0,1,0");
}

TEST_CASE_METHOD(RendezvousFixture, "a rank that has given up is not welcomed before it leaves") {
  join(0, 0);
  join(1, 1);
  rendezvous().receive(1, ReportFailure{"gave up"});
  join(2, 2);
  rendezvous().receive(1, Leave{});
  CHECK(messages_to(0).empty());
  CHECK(messages_to(1) == "leave acknowledged");
}

TEST_CASE_METHOD(RendezvousFixture, "a false claim is refused, and costs the others nothing") {
  join(0, 0);
  rendezvous().receive(7, Join{1, 4, "n"});
  CHECK_THAT(messages_to(7), Contains("rank 1 of 4, but the job has 3"));
  join(8, 3);
  CHECK_THAT(messages_to(8), Contains("rank 3 of 3"));
  join(9, 0);
  CHECK_THAT(messages_to(9), Contains("another process is rank 0"));
  CHECK_FALSE(rendezvous().connection_lost(9));

  join(1, 1);
  join(2, 2);
  CHECK(messages_to(0) == "welcome 0 to n as 0,0,0");

  join(10, 0);
  CHECK_THAT(messages_to(10), Contains("another process is rank 0"));
  rendezvous().receive(10, ReportFailure{"gave up"});
  rendezvous().receive(10, Leave{});
  CHECK(messages_to(0).empty());
}

TEST_CASE_METHOD(RendezvousFixture,
                 "one connection cannot join twice, or use the store before joining") {
  CHECK(error_of([&] { rendezvous().receive(0, Get{"key"}); }).kind() == ErrorKind::kProtocol);
  join(0, 0);
  CHECK(error_of([&] { join(0, 1); }).kind() == ErrorKind::kProtocol);
  join(1, 1);
  join(2, 2);
  CHECK(error_of([&] { join(0, 0); }).kind() == ErrorKind::kProtocol);
}

TEST_CASE_METHOD(RendezvousFixture, "a joining worker that leaves or is lost frees its rank") {
  join(7, 0);
  join(8, 1);
  rendezvous().receive(7, Leave{});
  CHECK_FALSE(rendezvous().connection_lost(8));
  join(2, 2);
  CHECK(messages_to(7) == "leave acknowledged");
  join(0, 0);
  CHECK_FALSE(rendezvous().connection_lost(7));
  join(1, 1);
  CHECK(messages_to(2) == "welcome 0 to n as 0,0,0");
}

TEST_CASE_METHOD(RendezvousFixture,
                 "settings that differ are shown to all, who may then try again") {
  for (int rank = 0; rank < 3; ++rank) {
    rendezvous().receive(10 + rank, Join{rank, 3, "n", rank == 2 ? "B=2" : "B=1"});
  }
  for (const ConnectionId each : {10, 11, 12}) {
    CHECK_THAT(messages_to(each), Contains("rank 0 has B=1, but rank 2 has B=2"));
  }
  for (int rank = 0; rank < 3; ++rank) join(rank, rank);
  CHECK(messages_to(0) == "welcome 0 to n as 0,0,0");
}

TEST_CASE_METHOD(RendezvousFixture,
                 "a rank that exits before joining fails earlier and later joins") {
  join(0, 0);
  rendezvous().rank_exited(2, "n", "exited with status 0");
  rendezvous().rank_exited(0, "n", "exited with status 1");
  join(1, 1);
  for (const ConnectionId each : {0, 1}) {
    CHECK(messages_to(each) == "failed: rank 2 on n exited with status 0, so the job cannot form");
  }
}

TEST_CASE_METHOD(RendezvousFixture,
                 "one rank's timeout tells all who wait which ranks are missing") {
  join(0, 0);
  join(2, 2);
  rendezvous().receive(2, TimeOut{5});
  for (const ConnectionId each : {0, 2}) {
    CHECK_THAT(messages_to(each), Contains("timed out after 5 s waiting for rank 1 to call init"));
  }
}

TEST_CASE_METHOD(RendezvousFixture,
                 "a timeout that arrives after the rank was welcomed is ignored") {
  join_all();
  rendezvous().receive(2, TimeOut{5});
  CHECK(messages_to(2).empty());
}

TEST_CASE_METHOD(RendezvousFixture,
                 "a reader gets a value whether it asks before or after the put") {
  join_all();
  rendezvous().receive(1, Get{"key"});
  rendezvous().receive(0, Put{"other", "x"});
  CHECK(messages_to(1).empty());
  rendezvous().receive(0, Put{"key", "value"});
  rendezvous().receive(2, Get{"key"});
  CHECK(messages_to(0).empty());
  CHECK(messages_to(1) == "key=value");
  CHECK(messages_to(2) == "key=value");
}

TEST_CASE_METHOD(RendezvousFixture, "a vote ends at its quorum, with the first objection") {
  join_all();
  rendezvous().receive(0, Vote{"v", 3, ""});
  rendezvous().receive(1, Vote{"v", 3, "first"});
  CHECK(messages_to(0).empty());
  rendezvous().receive(2, Vote{"v", 3, "second"});
  CHECK(messages_to(0) == "v=first");
  CHECK(messages_to(1) == "v=first");
}

TEST_CASE_METHOD(RendezvousFixture, "nothing is sent to a reader that has gone") {
  join_all();
  rendezvous().receive(1, Get{"key"});
  rendezvous().connection_lost(1);
  rendezvous().receive(0, Put{"key", "value"});
  CHECK(messages_to(1).empty());
}

TEST_CASE_METHOD(RendezvousFixture,
                 "a departure is passed on if its progress differs, and its exit is no failure") {
  join_all();
  rendezvous().receive(1, Leave{"7"});
  CHECK_FALSE(rendezvous().connection_lost(1));
  rendezvous().rank_exited(1, "n", "exited with status 0");
  const bool differs = GENERATE(true, false);
  rendezvous().receive(2, Leave{differs ? "6" : "7"});
  CHECK(messages_to(1) == "leave acknowledged");
  CHECK(messages_to(2) == "1 left at 7; leave acknowledged");
  CHECK(messages_to(0) == (differs ? "1 left at 7; 2 left at 6" : "1 left at 7"));
  CHECK(rendezvous().first_to_leave() == 1);
}

TEST_CASE_METHOD(RendezvousFixture, "everybody hears the first failure, and nothing after it") {
  join_all();
  rendezvous().receive(2, ReportFailure{"ran out of memory"});
  rendezvous().rank_exited(1, "n", "was killed");
  rendezvous().receive(2, Leave{"7"});
  CHECK(messages_to(0) == "failed: rank 2 on n ran out of memory");
  CHECK(rendezvous().first_to_leave() == 2);
}

TEST_CASE_METHOD(RendezvousFixture, "a failure names a rank that is out of descriptors") {
  join_all();
  rendezvous().receive(1, Heartbeat{.lacks_descriptors = true});
  rendezvous().receive(2, ReportFailure{"got no answer"});
  CHECK_THAT(messages_to(0), Contains("rank 1 on n has run out of file descriptors"));
}

TEST_CASE_METHOD(RendezvousFixture, "the keys of a removed process set are forgotten") {
  join_all();
  for (const char* key : {"w/1/a", "w/1/b", "w/10/a"}) rendezvous().receive(0, Put{key, "x"});
  rendezvous().receive(0, ForgetSet{{1, {0, 1}}, "w/1/"});
  for (const char* key : {"w/1/a", "w/1/b", "w/10/a"}) rendezvous().receive(1, Get{key});
  CHECK(messages_to(1) == "w/10/a=x");
}

TEST_CASE_METHOD(RendezvousFixture, "a failure after a departure is passed on too") {
  join_all();
  rendezvous().receive(1, Leave{"7"});
  rendezvous().rank_exited(2, "n", "was killed");
  CHECK(messages_to(0) == "1 left at 7; failed: rank 2 on n was killed");
  CHECK(rendezvous().first_to_leave() == 1);
}

TEST_CASE_METHOD(RendezvousFixture,
                 "a lost connection is the cause only if no exit status arrives") {
  join_all();
  CHECK(rendezvous().connection_lost(1));
  CHECK_FALSE(rendezvous().connection_lost(2));
  CHECK(messages_to(0).empty());
  CHECK(rendezvous().first_to_leave() == 1);
  SECTION("it arrives") {
    rendezvous().rank_exited(1, "n", "was killed");
    rendezvous().blame_vanished();
    CHECK(messages_to(0) == "failed: rank 1 on n was killed");
  }
  SECTION("it does not") {
    rendezvous().blame_vanished();
    CHECK_THAT(messages_to(0), Contains("failed: rank 1 on n lost its connection"));
  }
}

TEST_CASE_METHOD(RendezvousFixture, "the next generation inherits neither keys nor failures") {
  join_all();
  rendezvous().receive(0, Put{"key", "old"});
  rendezvous().receive(0, ReportFailure{"broke"});
  rendezvous().receive(0, Leave{});
  join(10, 0);
  rendezvous().receive(1, Leave{});
  join(11, 1);
  CHECK(rendezvous().connection_lost(2));
  CHECK(messages_to(10).empty());
  join(12, 2);
  rendezvous().blame_vanished();
  CHECK_FALSE(rendezvous().connection_lost(0));
  CHECK(rendezvous().first_to_leave() == std::nullopt);

  rendezvous().receive(10, Get{"key"});
  rendezvous().receive(11, Leave{"1"});
  CHECK(messages_to(10) == "welcome 1 to n as 0,0,0; 1 left at 1");
}

}  // namespace
}  // namespace hvd::testing
