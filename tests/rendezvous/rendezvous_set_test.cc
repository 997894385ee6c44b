// Several jobs within one launch.
#include <catch2/catch.hpp>

#include "rendezvous/rendezvous_set.h"
#include "support/local_job.h"

namespace hvd::testing {
namespace {

// A launch of four, in which rank r has the connection r.
class RendezvousSetFixture {
 protected:
  RendezvousSet& rendezvous() { return rendezvous_; }

  void join(const std::vector<int>& members, int index) {
    rendezvous_.receive(members[index],
                        Join{index, static_cast<int>(members.size()), "n", "", members});
  }
  template <typename Message>
  const Message* last_to(ConnectionId connection) {
    return last_.contains(connection) ? std::get_if<Message>(&last_.at(connection)) : nullptr;
  }

 private:
  std::map<ConnectionId, ServerMessage> last_;
  RendezvousSet rendezvous_{
      4, {[this](ConnectionId to, const ServerMessage& sent) { last_[to] = sent; }}};
};

TEST_CASE_METHOD(RendezvousSetFixture, "each subset forms and fails by itself") {
  for (const int index : {0, 1}) {
    join({3, 0}, index);
    join({1, 2}, index);
  }
  for (const int rank : {0, 1, 2, 3}) REQUIRE(last_to<Welcome>(rank) != nullptr);

  rendezvous().rank_exited(3, "n", "was killed");
  REQUIRE(last_to<JobFailed>(0) != nullptr);
  CHECK(last_to<JobFailed>(0)->cause == "rank 0 on n was killed");
  CHECK(last_to<JobFailed>(1) == nullptr);
  CHECK(rendezvous().first_to_leave(0) == 3);
  CHECK(rendezvous().first_to_leave(1) == std::nullopt);
}

TEST_CASE_METHOD(RendezvousSetFixture,
                 "an earlier exit stops only the subsets that the rank is in") {
  rendezvous().rank_exited(3, "n", "exited with status 0");
  join({0, 3}, 0);
  join({1}, 0);
  CHECK(last_to<JobFailed>(0) != nullptr);
  CHECK(last_to<Welcome>(1) != nullptr);
}

TEST_CASE_METHOD(RendezvousSetFixture, "a subset of ranks that were not launched is refused") {
  CHECK(error_of([&] { join({0, 4}, 0); }).kind() == ErrorKind::kProtocol);
  CHECK_FALSE(rendezvous().connection_lost(0));
}

}  // namespace
}  // namespace hvd::testing
