#include "launcher/plan/torchrun_variables.h"

#include <array>
#include <utility>

#include "common/variables.h"

namespace hvd::launcher {
namespace {

constexpr std::string_view kAddress = "MASTER_ADDR";
constexpr std::string_view kPort = "MASTER_PORT";
constexpr auto kOfTheLayout = std::to_array<std::string_view>(
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE",
     "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"});

bool is_wanted(const Environment& environment) {
  return environment.toggle(kTorchrunVariable).value_or(true);
}

bool names_only_its_own_host(std::string_view address) {
  return address == "localhost" || address == "::1" || address.starts_with("127.");
}

}  // namespace

bool has_torchrun_variables(const Options& options, const Environment& environment) {
  return is_wanted(environment) && !options.elastic.is_on();
}

void add_torchrun_place(Program& program, const Options& options, const TorchrunPlace& place) {
  Environment environment(std::move(program.variables));
  // Inside another job, the inherited address and port belong to that job.
  const bool is_nested = environment.text("RANK") && environment.text("WORLD_SIZE");
  const auto is_chosen = [&](std::string_view name) {
    return environment.text(name) && (!is_nested || options.exported.contains(std::string(name)));
  };
  if (!is_chosen(kAddress) || (!place.is_on_one_machine &&
                               names_only_its_own_host(environment.text(kAddress).value_or("")))) {
    environment.set(kAddress, place.master_address);
  }
  if (!is_chosen(kPort)) environment.set(kPort, std::to_string(place.master_port));
  environment.set("GROUP_RANK", std::to_string(place.host));
  environment.set("GROUP_WORLD_SIZE", std::to_string(place.host_count));
  program.variables = environment.variables();
}

void add_torchrun_rank(Environment& environment, const HostLayout& host, const Placement& place) {
  if (!is_wanted(environment)) return;
  // With these variables, PyTorch would look for torchrun's agent, and no rank would host the
  // store.
  Environment::Variables kept = environment.variables();
  std::erase_if(kept, [](const auto& each) { return each.first.starts_with("TORCHELASTIC_"); });
  environment = Environment(std::move(kept));
  if (environment.text(variables::kWorker)) {
    for (const std::string_view name : kOfTheLayout) environment.unset(name);
    return;
  }
  const std::string size = environment.text(variables::kSize).value_or("1");
  environment.set("RANK", std::to_string(place.rank));
  environment.set("WORLD_SIZE", size);
  environment.set("LOCAL_RANK", std::to_string(place.local_rank));
  environment.set("LOCAL_WORLD_SIZE", std::to_string(host.ranks.size()));
  environment.set("ROLE_NAME", "default");
  environment.set("ROLE_RANK", std::to_string(place.rank));
  environment.set("ROLE_WORLD_SIZE", size);
}

}  // namespace hvd::launcher
