#include <catch2/catch.hpp>

#include "runtime/api/runtime.h"
#include "runtime/bootstrap/settings.h"

namespace hvd {
namespace {

Settings read(Environment::Variables variables) {
  return Settings::read(Environment(std::move(variables)));
}

TEST_CASE("without variables a process is rank 0 of 1, with Horovod's defaults") {
  const Settings settings = read({});
  CHECK((settings.rank == 0 && settings.size == 1 && !settings.rendezvous));
  CHECK(settings.tuning.describe() ==
        "HOROVOD_SHM=1 HOROVOD_FUSION_THRESHOLD=134217728 HOROVOD_CACHE_CAPACITY=1024");
  CHECK(settings.silence_limit == std::chrono::seconds(30));
}

TEST_CASE("a bad or missing variable is named") {
  CHECK_THROWS_WITH(read({{"HOROVOD_FUSION_THRESHOLD", "64M"}}),
                    Catch::Contains("HOROVOD_FUSION_THRESHOLD") && Catch::Contains("64M"));
  CHECK_THROWS_WITH(read({{"HOROVOD_SHM", "maybe"}}), Catch::Contains("HOROVOD_SHM"));
  CHECK_THROWS_WITH(read({{"HOROVOD_SIZE", "2"}, {"HOROVOD_RANK", "2"}}),
                    Catch::Contains("HOROVOD_RANK"));
  CHECK_THROWS_WITH(read({{"HOROVOD_SIZE", "2"}}),
                    Catch::StartsWith("HOROVOD_GLOO_RENDEZVOUS_ADDR is not set"));
  CHECK_THROWS_WITH(
      read({{"HOROVOD_GLOO_RENDEZVOUS_ADDR", "127.0.0.1"}, {"HOROVOD_GLOO_RENDEZVOUS_PORT", "80"}}),
      Catch::StartsWith("HOROVOD_SECRET is not set"));
}

TEST_CASE("an unknown log level means the default") {
  CHECK(read({{"HOROVOD_LOG_LEVEL", "Debug"}}).log_level == LogLevel::kDebug);
  CHECK(read({{"HOROVOD_LOG_LEVEL", "chatty"}}).log_level == LogLevel::kWarning);
}

TEST_CASE("a stall's shutdown time yields only to a warning time that was set") {
  using std::chrono::seconds;
  const std::pair<std::string, std::string> five{"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "5"};
  CHECK(read({}).stall_warning == seconds(60));
  CHECK(read({five}).stall_shutdown == seconds(5));
  CHECK(read({five, {"HOROVOD_STALL_CHECK_TIME_SECONDS", "5"}}).stall_shutdown == seconds(5));
  CHECK(read({five, {"HOROVOD_STALL_CHECK_TIME_SECONDS", "6"}}).stall_shutdown == seconds(0));
  const Settings off = read({five, {"HOROVOD_STALL_CHECK_DISABLE", "1"}});
  CHECK((off.stall_warning == seconds(0) && off.stall_shutdown == seconds(0)));
}

TEST_CASE("a deadlock ends the job after ten minutes, unless the user has decided otherwise") {
  using std::chrono::seconds;
  const std::string shutdown = "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS";
  const std::pair<std::string, std::string> own{"HOROVOD_DEADLOCK_SHUTDOWN_TIME_SECONDS", "7"};
  CHECK(read({}).deadlock_shutdown == seconds(600));
  CHECK(read({own}).deadlock_shutdown == seconds(7));
  CHECK(read({{shutdown, "3600"}}).deadlock_shutdown == seconds(0));
  CHECK(read({own, {shutdown, "3600"}}).deadlock_shutdown == seconds(7));
  CHECK(read({own, {shutdown, "0"}}).deadlock_shutdown == seconds(0));
  CHECK(read({own, {"HOROVOD_STALL_CHECK_DISABLE", "1"}}).deadlock_shutdown == seconds(0));
  CHECK_THROWS_WITH(read({{own.first, "soon"}}), Catch::Contains(own.first));
}

TEST_CASE("in an elastic job a rank keeps its local rank, even beside an empty slot") {
  const std::vector hosts{0, 1, 1};
  const std::vector local_ranks{1, 0, 1};
  CHECK(RankLayout::of(0, hosts, local_ranks) == RankLayout{0, 3, 1, 1, 0, 2, false});
  CHECK(RankLayout::of(1, hosts, local_ranks) == RankLayout{1, 3, 0, 2, 0, 1, false});
}

TEST_CASE("cross ranks count only the hosts that have the same local rank") {
  const std::vector hosts{0, 1, 1, 1, 2, 2};
  CHECK(RankLayout::of(0, hosts) == RankLayout{0, 6, 0, 1, 0, 3, false});
  CHECK(RankLayout::of(2, hosts) == RankLayout{2, 6, 1, 3, 0, 2, false});
  CHECK(RankLayout::of(3, hosts) == RankLayout{3, 6, 2, 3, 0, 1, false});
  CHECK(RankLayout::of(5, hosts) == RankLayout{5, 6, 1, 2, 1, 2, false});
}

TEST_CASE("ranks may be placed on hosts round-robin") {
  CHECK(RankLayout::of(3, std::vector{0, 1, 0, 1}) == RankLayout{3, 4, 1, 2, 1, 2, true});
}

}  // namespace
}  // namespace hvd
