// The state that all parts of the simulated GPU share: one lock, options, counters and violations.
//
// Every function of the double expects the lock to be held, unless it says otherwise.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <sstream>
#include <string>
#include <string_view>
#include <thread>

namespace simgpu {

using Time = std::chrono::steady_clock::time_point;
using Numbers = std::map<std::string, std::int64_t, std::less<>>;

struct World {
  std::mutex mutex;
  std::condition_variable_any changed;
  Numbers options;
  Numbers counters;
  std::deque<std::string> violations;
  std::mt19937_64 random;
};

// Needs no lock. The World is never destroyed, since streams may still run while the process exits.
World& world();

// Returns an instance of any other state, which is likewise never destroyed.
template <typename T>
T& lasting() {
  static T& state = *new T();
  return state;
}

std::int64_t& option(std::string_view name);
std::int64_t& counter(std::string_view name);
void reset_options();
void reset_counters();
// Returns an environment variable, or an empty string if it is not set. Needs no lock.
std::string variable(const std::string& name);

inline Time now() { return std::chrono::steady_clock::now(); }
bool has_outlasted_watchdog(Time start);

// Releases the lock while it waits.
void wait_until(const std::function<bool()>& is_done);
// The new thread blocks signals, so that the program's own threads handle them.
std::thread start_thread(std::function<void()> body);

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream joined;
  (joined << ... << parts);
  return joined.str();
}

// Reports a violation, and returns only if violations are merely recorded.
void report(const std::string& violation);

// A violation after which the call cannot continue.
struct Refusal {
  std::string reason;
  int code;
};
inline constexpr int kInvalidValue = 1;

template <typename... Parts>
void require(bool condition, const Parts&... reason) {
  if (!condition) throw Refusal{text(reason...), kInvalidValue};
}

// Takes the lock for an exported function. Returns 0, or the code of the refusal that it reported.
int enter(std::string_view function, const std::function<void()>& body);

}  // namespace simgpu
