#include "world.h"

#include <algorithm>
#include <cctype>
#include <csignal>
#include <cstdio>
#include <cstdlib>

namespace simgpu {
namespace {

void print(const std::string& line) { std::fprintf(stderr, "simulated GPU: %s\n", line.c_str()); }

[[noreturn]] void die(const std::string& reason) {
  print(reason);
  std::abort();
}

void read_options(World& state) {
  state.options = {{"seed", 1},
                   {"devices", 4},
                   {"driver_version", 12060},
                   {"nccl_version", 22703},
                   {"init_error", 0},
                   {"module_error", 0},
                   {"memory_pools", 1},
                   {"memory_mib", 8192},
                   {"capturing", 0},
                   {"setup_delay_ms", 0},
                   {"setup_error", 0},
                   {"connect_hangs", 0},
                   {"kernels_hang", 0},
                   {"abort_hangs", 0},
                   {"remote_errors", 0},
                   {"abort_waits", 1},
                   {"ignore_library_waits", 0},
                   {"ignore_user_waits", 0},
                   {"watchdog_ms", 60000},
                   {"record_only", 0}};
  for (auto& [key, value] : state.options) {
    std::string name = "SIMULATED_GPU_" + key;
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
    const std::string given = variable(name);
    if (given.empty()) continue;
    char* end = nullptr;
    value = std::strtoll(given.c_str(), &end, 10);
    if (*end != '\0') die(text(name, " must be a whole number, not '", given, "'"));
  }
  state.random.seed(state.options["seed"]);
}

World* create_world() {
  auto* state = new World();
  read_options(*state);
  std::istringstream names(
      "launches pack_launches unpack_launches adasum_launches uploads downloads copies nccl_calls "
      "allreduce reduce reducescatter allgather broadcast send recv nccl_launches comms_made "
      "comms_aborted comms_destroyed live_comms live_calls host_waits device_syncs "
      "live_allocations "
      "live_user_allocations live_pinned live_events live_streams");
  for (std::string name; names >> name;) state->counters[name] = 0;
  return state;
}

std::int64_t& look_up(Numbers& numbers, std::string_view kind, std::string_view name) {
  const auto found = numbers.find(name);
  if (found == numbers.end()) die(text("there is no ", kind, " named '", name, "'"));
  return found->second;
}

}  // namespace

World& world() {
  static World& state = *create_world();
  return state;
}

std::int64_t& option(std::string_view name) { return look_up(world().options, "option", name); }
std::int64_t& counter(std::string_view name) { return look_up(world().counters, "counter", name); }
void reset_options() { read_options(world()); }

void reset_counters() {
  for (auto& [name, value] : world().counters) {
    if (!name.starts_with("live_")) value = 0;
  }
}

std::string variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());  // NOLINT(concurrency-mt-unsafe): as NCCL does.
  return value == nullptr ? "" : value;
}

bool has_outlasted_watchdog(Time start) {
  return now() - start > std::chrono::milliseconds(option("watchdog_ms"));
}

void wait_until(const std::function<bool()>& is_done) {
  // The wait also times out regularly, for conditions that depend on the time.
  while (!is_done()) world().changed.wait_for(world().mutex, std::chrono::milliseconds(20));
}

std::thread start_thread(std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread thread(std::move(body));
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return thread;
}

void report(const std::string& violation) {
  if (option("record_only") == 0) die(violation);
  print(violation);
  world().violations.push_back(violation);
}

int enter(std::string_view function, const std::function<void()>& body) {
  const std::lock_guard lock(world().mutex);
  try {
    body();
    return 0;
  } catch (const Refusal& refusal) {
    report(text(function, ": ", refusal.reason));
    return refusal.code;
  }
}

}  // namespace simgpu
