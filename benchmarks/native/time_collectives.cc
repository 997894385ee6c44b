// One rank of a benchmark that times a library's collectives and checks their results.
//
// Usage: <program> [--slow-link] <samples> <kind>:<bytes>:<calls per sample>...
//
// Over a slow link, ranks leave a barrier up to a one-way delay apart. With --slow-link they start
// each sample by the clock instead, which the test cluster's hosts share, and warm up only once.
#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "contender.h"

namespace benchmark {
namespace {

using Clock = std::chrono::steady_clock;

// The values repeat with a prime period, so that the check detects a misplaced block.
constexpr std::size_t kPeriod = 97;
// This is long enough for every rank to learn the time at which a sample starts.
constexpr std::chrono::milliseconds kStartNotice{80};

struct Case {
  std::string name;
  Collective collective;
  bool is_in_place;
  bool is_in_library_memory;
  std::size_t length;  // Of the larger of input and output.
  int calls;
};

Case parse(const std::string& name) {
  const std::map<std::string, Collective> kinds{
      {"allreduce", Collective::kAllreduce},        {"allreduce-to", Collective::kAllreduce},
      {"allgather", Collective::kAllgather},        {"broadcast", Collective::kBroadcast},
      {"alltoall", Collective::kAlltoall},          {"reducescatter", Collective::kReducescatter},
      {"allreduce-shared", Collective::kAllreduce}, {"send", Collective::kSend},
      {"exchange", Collective::kExchange}};
  std::istringstream fields(name);
  std::string kind;
  std::size_t bytes = 0;
  char colon = 0;
  int calls = 0;
  std::getline(fields, kind, ':') >> bytes >> colon >> calls;
  if (!fields || !kinds.contains(kind)) throw std::runtime_error(name + " is no case");
  const bool is_shared = kind == "allreduce-shared";
  const bool is_in_place = is_shared || kind == "allreduce" || kind == "broadcast";
  return {name, kinds.at(kind), is_in_place, is_shared, bytes / sizeof(float), calls};
}

// The values of rank `rank` from the index `start` on.
struct Pattern {
  int rank;
  std::size_t start = 0;

  std::array<float, kPeriod> period(float factor = 1) const {
    std::array<float, kPeriod> values{};
    for (std::size_t index = 0; index < kPeriod; ++index) {
      values.at(index) = factor * static_cast<float>((rank + 1) * ((start + index) % kPeriod + 1));
    }
    return values;
  }

  void fill(std::span<float> room) const {
    const auto values = period();
    for (std::size_t done = 0; done < room.size(); done += kPeriod) {
      std::copy_n(values.begin(), std::min(kPeriod, room.size() - done), &room[done]);
    }
  }

  bool matches(std::span<const float> found, float factor) const {
    const auto values = period(factor);
    for (std::size_t done = 0; done < found.size(); done += kPeriod) {
      const auto part = found.subspan(done, std::min(kPeriod, found.size() - done));
      if (!std::equal(part.begin(), part.end(), values.begin())) return false;
    }
    return std::ranges::none_of(values, [](float value) { return std::isinf(value); });
  }
};

// What the output holds in the place of rank `block`'s share. The values are exact when the number
// of ranks is a power of two.
Pattern expected(const Case& timed, Place place, int block, std::size_t share) {
  const int like_the_sum = place.size * (place.size + 1) / 2 - 1;
  switch (timed.collective) {
    case Collective::kAllreduce:
      break;
    case Collective::kAllgather:
      return {block};
    case Collective::kBroadcast:
      return {0, block * share};
    case Collective::kAlltoall:
      return {block, place.rank * share};
    case Collective::kReducescatter:
      return {like_the_sum, place.rank * share};
    case Collective::kSend:
    case Collective::kExchange:
      return {place.counterpart(), block * share};
  }
  return {like_the_sum, block * share};
}

// An in-place allreduce sums the results of the previous one, so one check covers all calls.
float growth_of(const Case& timed, Place place) {
  const bool compounds = timed.is_in_place && timed.collective == Collective::kAllreduce;
  return compounds ? std::ldexp(1.0F, std::ilogb(place.size) * (timed.calls - 1)) : 1;
}

float slowest(float seconds, Place place) {
  std::vector<float> of_all(place.size);
  of_all[place.rank] = seconds;
  run(Collective::kAllreduce, of_all, of_all);
  return std::ranges::max(of_all);
}

void check(const Case& timed, Place place, std::span<const float> output) {
  if (timed.collective == Collective::kSend && place.is_sender()) return;
  const std::size_t share = std::max<std::size_t>(1, timed.length / place.size);
  for (int block = 0; block * share < output.size(); ++block) {
    const auto found =
        output.subspan(block * share, std::min(share, output.size() - block * share));
    if (!expected(timed, place, block, share).matches(found, growth_of(timed, place))) {
      throw std::runtime_error("wrong result for " + timed.name);
    }
  }
}

// Sleeps until a time that rank 0 chooses. It travels as floats that hold one byte each.
void start_by_the_clock(Place place) {
  std::array<float, sizeof(Clock::rep)> digits{};
  Clock::rep ticks = place.rank == 0 ? (Clock::now() + kStartNotice).time_since_epoch().count() : 0;
  for (float& digit : digits) digit = static_cast<float>(std::exchange(ticks, ticks / 256) % 256);
  run(Collective::kAllreduce, digits, digits);
  std::ranges::reverse(digits);
  for (const float digit : digits) ticks = ticks * 256 + static_cast<Clock::rep>(digit);
  std::this_thread::sleep_until(Clock::time_point(Clock::duration(ticks)));
}

float take_sample(const Case& timed, Place place, bool is_link_slow, std::span<float> input,
                  std::span<float> output) {
  Pattern{place.rank}.fill(input);
  if (!timed.is_in_place) std::ranges::fill(output, 0);
  // The first call synchronizes the ranks, and the second starts with all of them awake.
  slowest(0, place);
  if (is_link_slow) {
    start_by_the_clock(place);
  } else {
    slowest(0, place);
  }
  const auto start = Clock::now();
  for (int call = 0; call < timed.calls; ++call) run(timed.collective, input, output);
  const std::chrono::duration<float> taken = Clock::now() - start;
  // Collect the time before the check, which would take cores from ranks still being timed.
  const float seconds = slowest(taken.count(), place);
  check(timed, place, output);
  return seconds / static_cast<float>(timed.calls);
}

void report(const std::string& name, const std::vector<float>& values) {
  std::ostringstream line;
  line << "result " << name;
  for (const float value : values) line << ' ' << value;
  std::cout << line.str() << '\n' << std::flush;
}

float peak_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  float kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

void time_all(int samples, bool is_link_slow, const std::vector<Case>& cases) {
  const std::size_t longest = std::ranges::max(cases, {}, &Case::length).length;
  std::vector<float> first(longest);
  std::vector<float> second(longest);
  const float bytes_without_library = peak_bytes();
  const Place place = join_job();
  for (const Case& timed : cases) {
    const auto length_if = [&](Collective shared_out) {
      return timed.collective == shared_out ? timed.length / place.size : timed.length;
    };
    float* start = timed.is_in_library_memory ? allocate_shared(timed.length) : first.data();
    const std::span input(start, length_if(Collective::kAllgather));
    const std::span output(timed.is_in_place ? start : second.data(),
                           length_if(Collective::kReducescatter));
    std::vector<float> seconds;
    for (int sample = is_link_slow ? -1 : -2; sample < samples; ++sample) {
      const float taken = take_sample(timed, place, is_link_slow, input, output);
      if (sample >= 0) seconds.push_back(taken);
    }
    if (place.rank == 0) report(timed.name, seconds);
  }
  const float added = slowest(peak_bytes() - bytes_without_library, place);
  if (place.rank == 0) report("memory", {added});
  leave_job();
}

}  // namespace

[[gnu::weak]] float* allocate_shared(std::size_t /*length*/) {
  throw std::runtime_error("this library allocates no memory");
}

}  // namespace benchmark

int main(int argc, char** argv) {
  try {
    std::vector<std::string> arguments(argv + 1, argv + argc);
    const bool is_link_slow = std::erase(arguments, "--slow-link") > 0;
    if (arguments.size() < 2) throw std::runtime_error("give a number of samples, and cases");
    std::vector<benchmark::Case> cases;
    for (const std::string& name : std::span(arguments).subspan(1)) {
      cases.push_back(benchmark::parse(name));
    }
    benchmark::time_all(std::stoi(arguments.front()), is_link_slow, cases);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
