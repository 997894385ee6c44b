#include "launcher/job/supervision.h"

#include <algorithm>
#include <limits>
#include <random>

namespace hvd::launcher {
namespace {

ElasticRules rules_for(const LaunchPlan& plan) {
  const ElasticOptions& elastic = plan.options.elastic;
  ElasticRules rules{.start_count = plan.options.process_count,
                     .min_count = elastic.min_count.value_or(plan.options.process_count),
                     .max_count = elastic.max_count.value_or(kMaxRanks),
                     .reset_limit = elastic.reset_limit,
                     .cooldown_seconds = elastic.cooldown_seconds,
                     .seed = std::random_device()()};
  const Environment environment = user_environment(plan.options, plan.inherited);
  if (const auto seconds =
          environment.integer(variables::kElasticTimeout, 0, std::numeric_limits<int>::max())) {
    rules.slot_timeout = std::chrono::seconds(*seconds);
  }
  if (environment.text(variables::kStartTimeout)) rules.start_limit = plan.start_limit;
  return rules;
}

}  // namespace

Supervisor supervisor_for(const LaunchPlan& plan) {
  Timeouts timeouts{.grace = plan.options.grace_period};
  // A suspected rank must still get its SIGTERM before the SIGKILL.
  timeouts.suspect = std::min(timeouts.suspect, timeouts.notice + timeouts.grace * 4 / 5);
  if (plan.options.elastic.is_on()) return {rules_for(plan), timeouts};
  return Supervisor(plan.layout, timeouts);
}

}  // namespace hvd::launcher
