#include "launcher/cli/dry_run.h"

#include <fmt/format.h>

#include <algorithm>

#include "launcher/plan/program.h"
#include "launcher/remote/commands.h"

namespace hvd::launcher {
namespace {

std::string describe_ranks(const HostLayout& host) {
  if (host.ranks.size() == 1) return fmt::format("rank {}", host.ranks.front().rank);
  return fmt::format("ranks {}-{}", host.ranks.front().rank, host.ranks.back().rank);
}

std::string_view name_of(Binding binding) {
  if (binding == Binding::kNone) return "none";
  return binding == Binding::kCore ? "core" : "numa";
}

Words names_that_are_set(const LaunchPlan& plan) {
  const HostLayout& host = plan.layout.front();
  Program program = plan.program_for(plan.routes.front(), "", 0, "");
  const bool is_like_torchrun =
      has_torchrun_variables(plan.options, Environment(program.variables));
  if (is_like_torchrun) {
    add_torchrun_place(program, plan.options, {.is_on_one_machine = plan.is_on_one_machine()});
  }
  Environment environment = rank_environment(program, host, host.ranks.front(), 1);
  if (is_like_torchrun) add_torchrun_rank(environment, host, host.ranks.front());
  const Environment::Variables& inherited = plan.inherited.variables();
  Words names;
  for (const auto& [name, value] : environment.variables()) {
    const auto before = inherited.find(name);
    if (before == inherited.end() || before->second != value ||
        plan.options.exported.contains(name) || plan.options.assigned.contains(name)) {
      names.push_back(name);
    }
  }
  return names;
}

Words names_that_stay(const LaunchPlan& plan) {
  Words names;
  for (const auto& [name, value] : plan.inherited.variables()) {
    if (stays_on_its_host(name) && !plan.options.assigned.contains(name)) names.push_back(name);
  }
  return names;
}

}  // namespace

std::string describe_plan(const LaunchPlan& plan) {
  std::string text;
  const auto add = [&](std::string_view label, std::string_view value) {
    if (!value.empty()) text += fmt::format("{:<11}{}\n", label, value);
  };
  add("Command:", quote_words(plan.options.command));
  add("Directory:", plan.directory);
  add("Ranks:", std::to_string(plan.layout.back().ranks.back().rank + 1));
  if (const auto minimum = plan.options.elastic.min_count) {
    add("Elastic:", fmt::format("goes on with as few as {}", *minimum));
  }
  add("Binding:", name_of(plan.binding));
  add("Sets:", fmt::format("{}", fmt::join(names_that_are_set(plan), " ")));
  if (!are_all_local(plan.routes)) {
    add("Withholds:", fmt::format("{}", fmt::join(names_that_stay(plan), " ")));
    add("Agent:", agent_script(plan.options.remote));
  }

  std::size_t name_width = 0;
  std::size_t ranks_width = 0;
  for (const HostLayout& host : plan.layout) {
    name_width = std::max(name_width, host.name.size());
    ranks_width = std::max(ranks_width, describe_ranks(host).size());
  }
  text += "Hosts:\n";
  for (std::size_t host = 0; host < plan.layout.size(); ++host) {
    text +=
        fmt::format("  {:<{}}  {:<{}}  {}\n", plan.layout[host].name, name_width,
                    describe_ranks(plan.layout[host]), ranks_width, plan.routes[host].describe());
  }
  return text;
}

}  // namespace hvd::launcher
