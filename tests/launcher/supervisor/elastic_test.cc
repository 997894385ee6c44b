// The rules of an elastic job, one at a time. The simulator tries them together.
#include <catch2/catch.hpp>
#include <csignal>

#include "launcher/plan/hostfile.h"
#include "launcher/supervisor/supervisor.h"

namespace hvd::launcher {
namespace {

using Catch::Contains;
using std::chrono::seconds;
using Hosts = std::vector<Host>;
using Workers = std::vector<int>;

// Workers are numbered in the order in which they are started.
class ElasticJob {
 public:
  explicit ElasticJob(const ElasticRules& rules, Timeouts timeouts = {})
      : supervisor(rules, timeouts) {}

  void tell(const Event& event) {
    const Actions more = supervisor.handle(event, now);
    actions_.insert(actions_.end(), more.begin(), more.end());
  }
  void list(const Hosts& hosts) { tell(event::HostsListed{hosts}); }
  void arrive(const Workers& workers) {
    for (const int worker : workers) tell(server_event::Arrived{worker});
  }
  void crash(int worker) { tell(event::RankExited{worker, {.code = 7}, worker}); }
  void commit(const Workers& workers) {
    for (const int worker : workers) tell(server_event::HoldsState{worker, true});
  }
  void pass(Clock::duration time) {
    now += time;
    tell(event::TimePassed{});
  }
  void start(const Hosts& hosts) {
    list(hosts);
    const Workers all = started();
    arrive(all);
    REQUIRE(formed() == all);
    commit(all);
  }

  // Each of these returns the supervisor's actions since its previous call.
  template <typename Kind>
  std::vector<Kind> take() {
    std::vector<Kind> taken;
    for (const Action& each : actions_) {
      if (const auto* chosen = std::get_if<Kind>(&each)) taken.push_back(*chosen);
    }
    std::erase_if(actions_, [](const Action& each) { return std::holds_alternative<Kind>(each); });
    return taken;
  }
  Workers started() {
    Workers workers;
    for (const auto& start : take<action::StartRanks>()) {
      for (const order::NewWorker& new_worker : start.new_workers)
        workers.push_back(new_worker.worker);
    }
    return workers;
  }
  Workers formed() {
    const auto forms = take<action::Form>();
    return forms.empty() ? Workers() : forms.back().workers;
  }
  std::vector<action::TellOfChange> told() { return take<action::TellOfChange>(); }
  std::string last_line() const {
    const JobOutcome outcome = supervisor.outcome();
    return outcome.lines.empty() ? "" : outcome.lines.back();
  }

  Supervisor supervisor;
  Time now;

 private:
  Actions actions_;
};

TEST_CASE("a job waits for -np slots, and then fills all up to the maximum") {
  ElasticJob job({.start_count = 3, .min_count = 1, .max_count = 4});
  job.list({{"a", 2}});
  CHECK(job.started().empty());
  job.list({{"b", 4}, {"a", 2}});
  CHECK(job.started() == Workers{0, 1, 2, 3});
  job.arrive({3, 2, 1});
  job.pass(seconds(3600));
  CHECK(job.formed().empty());
  job.arrive({0});
  CHECK(job.formed() == Workers{0, 1, 2, 3});
  CHECK(job.supervisor.worker_table().describe(0) == "rank 0 on a");
}

TEST_CASE("survivors go on at once, and hear of the replacement only when it waits in init") {
  ElasticJob job({.start_count = 3, .min_count = 2, .reset_limit = 1});
  job.start({{"a", 3}});
  job.crash(0);
  CHECK(job.started() == Workers{3});
  job.arrive({1, 2});
  CHECK(job.formed() == Workers{1, 2});
  CHECK(job.told().empty());
  job.arrive({3});
  CHECK(job.told() == std::vector<action::TellOfChange>{{.has_additions = true}});
  job.arrive({2, 1});
  CHECK(job.formed() == Workers{1, 2, 3});
  CHECK(job.supervisor.worker_table()[3].local_rank == 0);

  job.crash(2);
  job.arrive({1, 3});
  CHECK_THAT(job.last_line(), Contains("exceeded limit 1"));
  CHECK(job.supervisor.outcome().status == 7);
}

TEST_CASE("a slot's third failure with no commit between blacklists its host") {
  ElasticJob job({.start_count = 3, .min_count = 1});
  job.start({{"a", 1}, {"b", 2}});
  job.crash(2);
  job.arrive({0, 1});
  job.commit({0, 1});
  job.crash(3);
  const bool commits = GENERATE(true, false);
  job.arrive({4, 0, 1});
  if (commits) job.commit({0, 1, 4});
  job.started();
  job.crash(4);
  CHECK(job.started() == (commits ? Workers{5} : Workers{}));
  CHECK(job.take<action::EndRank>() ==
        (commits ? std::vector<action::EndRank>{} : std::vector<action::EndRank>{{1, SIGTERM}}));
}

TEST_CASE("the cooldown doubles with each ban, up to its maximum") {
  ElasticJob job({.start_count = 2, .cooldown_seconds = {{10, 70}}, .seed = GENERATE(1U, 2U, 3U)});
  job.start({{"a", 1}, {"b", 1}});
  job.tell(event::AgentEnded{1, "it crashed"});
  job.arrive({0});
  for (int host = 2; const auto& [least, most] : {std::pair(20, 30), {40, 50}, {70, 70}}) {
    job.pass(seconds(least) - std::chrono::milliseconds(1));
    CHECK(job.started().empty());
    job.pass(seconds(most - least) + std::chrono::milliseconds(1));
    CHECK(job.started().size() == 1);
    job.tell(event::StartFailed{host++, "no route"});
  }
}

TEST_CASE("a removed host's workers are dismissed, and their exits mean nothing") {
  ElasticJob job({.start_count = 2});
  job.start({{"a", 1}, {"b", 1}});
  job.list({{"b", 1}});
  CHECK(job.told() == std::vector<action::TellOfChange>{{.has_removals = true}});
  job.arrive({0, 1});
  CHECK(job.formed() == Workers{1});
  CHECK(job.take<action::Dismiss>().at(0).worker == 0);
  job.tell(event::RankExited{0, {.code = GENERATE(0, 1)}});
  CHECK(job.take<action::RetireHost>() == std::vector<action::RetireHost>{{0}});
  CHECK(job.take<action::EndRank>().empty());
  CHECK(job.last_line().empty());
}

TEST_CASE("with no host listed the state is kept, until the timeout") {
  ElasticJob job({.start_count = 1, .slot_timeout = seconds(9)});
  job.start({{"a", 1}});
  job.list({});
  job.arrive({0});
  job.pass(seconds(8));
  SECTION("its host comes back") {
    job.list({{"a", 1}});
    CHECK(job.formed() == Workers{0});
  }
  SECTION("it does not") {
    job.pass(seconds(1));
    CHECK_THAT(job.last_line(), Contains("Timed out waiting 9 s"));
  }
}

TEST_CASE("a list of only new hosts is trusted only once workers have started there") {
  ElasticJob job({.start_count = 1});
  job.start({{"a", 1}});
  job.list({{"Unauthorized", 1}});
  CHECK(job.told().empty());
  SECTION("none does") {
    job.tell(event::StartFailed{1, "no such host"});
    job.pass(seconds(3600));
    CHECK((job.told().empty() && job.last_line().empty()));
  }
  SECTION("one does") {
    job.arrive({1, 0});
    CHECK_THAT(job.last_line(), Contains("No hosts from previous set remaining"));
  }
}

TEST_CASE("a worker that never got the state cannot carry the job on") {
  ElasticJob job({.start_count = 1});
  job.start({{"a", 1}});
  job.list({{"a", 2}});
  job.arrive({1, 0});
  REQUIRE(job.formed() == Workers{0, 1});
  job.crash(0);
  job.arrive({1});
  CHECK(job.formed().empty());
  CHECK(job.supervisor.outcome().status == 7);
}

TEST_CASE("of two hosts that cannot talk, the newer is blacklisted") {
  ElasticJob job({.start_count = 2});
  job.start({{"a", 1}, {"b", 1}});
  job.tell(server_event::Failed{Fault::kLink, "the link is cut", {0, 1}});
  job.arrive({0});
  CHECK(job.formed() == Workers{0});
}

TEST_CASE("the first success ends the job, with the status of that generation alone") {
  ElasticJob job({.start_count = 3});
  job.start({{"a", 3}});
  job.crash(2);
  job.arrive({0, 1});
  job.tell(event::RankExited{0, {}});
  CHECK(job.take<action::EndRank>() == std::vector<action::EndRank>{{3, SIGTERM}});
  const int code = GENERATE(0, 5);
  job.tell(event::RankExited{1, {.code = code}});
  job.tell(event::RankExited{3, {.signal = SIGTERM}});
  job.tell(event::AgentEnded{0});
  CHECK(job.supervisor.is_over());
  CHECK(job.supervisor.outcome().status == code);
}

TEST_CASE("of hosts that keep failing to connect, the newest is blacklisted, and no bystander") {
  const auto [named, left] = GENERATE(table<Workers, Workers>(
      {{{0, 1}, {0, 2}}, {{1, 0}, {0, 2}}, {{0, 0}, {1, 2}}, {{0}, {0, 1}}}));
  ElasticJob job({.start_count = 3, .min_count = 1, .max_count = 3});
  job.start({{"a", 1}, {"b", 1}, {"c", 1}});
  for (int attempt = 1; attempt <= 3; ++attempt) {
    job.tell(server_event::Failed{Fault::kReported, "cannot connect", named});
    job.arrive({0, 1, 2});
    CHECK(job.formed() == (attempt < 3 ? Workers{0, 1, 2} : left));
  }
}

TEST_CASE("a dismissed worker that is killed is named, unless a scheduler's signal spares it") {
  ElasticJob job({.start_count = 2}, {.preemption = std::chrono::hours(1)});
  job.start({{"a", 1}, {"b", 1}});
  job.list({{"a", 1}});
  job.arrive({0, 1});
  REQUIRE(job.take<action::Dismiss>().size() == 1);
  const bool is_preempted = GENERATE(true, false);
  if (is_preempted) job.tell(event::Interrupted{SIGTERM, /*is_preemption=*/true});
  job.take<action::EndRank>();
  job.pass(seconds(60));
  CHECK(job.take<action::EndRank>().size() == (is_preempted ? 0 : 1));
  CHECK_THAT(job.last_line(), Contains(is_preempted ? "SIGTERM" : "raise --grace-period"));
}

}  // namespace
}  // namespace hvd::launcher
