// The real negotiation of thousands of ranks, along the real routes, on one thread.
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <catch2/catch.hpp>
#include <deque>

#include "backends/tcp/schedule.h"
#include "runtime/negotiation/negotiator.h"

namespace hvd::testing {
namespace {

constexpr int kRanksPerHost = 8;
constexpr int kTensors = 4;

struct Rank {
  Rank(int rank, int size) : negotiator(rank, size, kTensors), operations(kTensors) {
    for (int index = 0; index < kTensors; ++index) {
      Operation& operation = operations[index];
      operation.description = {.name = fmt::format("gradient.{}", index),
                               .kind = Collective::kAllreduce,
                               .tensors = {{.shape = {1000}}}};
      operation.encoded = encode(operation.description);
    }
  }

  Negotiator negotiator;
  std::vector<Operation> operations;
  std::size_t agreed = 0;
};

// Only a host's leader merges or uses the network, so it is the busiest of its ranks.
class Job {
 public:
  explicit Job(int hosts) : bytes_of_leader_(hosts) {
    for (int host = 0; host < hosts; ++host)
      schedules_.push_back(SchedulePlanner(hosts, host, 0).round());
    for (int rank = 0; rank < hosts * kRanksPerHost; ++rank) {
      ranks_.emplace_back(rank, hosts * kRanksPerHost);
    }
  }

  // In each of two rounds, every rank announces half of its tensors. With `is_shuffled`, the choice
  // of that half follows no pattern across the ranks.
  void step(bool is_shuffled) {
    for (const int half : {0, kTensors / 2}) {
      std::vector<std::string> of_host(schedules_.size());
      for (std::size_t index = 0; index < ranks_.size(); ++index) {
        const std::size_t first = half + (is_shuffled ? index * index / 7 : 0);
        std::vector<Operation*> fresh;
        for (std::size_t next = first; next < first + kTensors / 2; ++next) {
          fresh.push_back(&ranks_[index].operations[next % kTensors]);
        }
        const std::string_view message = ranks_[index].negotiator.announce(fresh, false);
        std::string& merged = of_host[index / kRanksPerHost];
        merged = merged.empty() ? std::string(message) : merge_messages(merged, message);
        bytes_of_leader_[index / kRanksPerHost] += message.size();
      }
      exchange(of_host);
      for (std::size_t index = 0; index < ranks_.size(); ++index) {
        const std::string_view outcome = of_host[index / kRanksPerHost];
        ranks_[index].agreed += ranks_[index].negotiator.conclude({&outcome, 1}).agreed.size();
      }
    }
  }

  bool all_agreed_on(std::size_t count) const {
    return std::ranges::all_of(ranks_, [&](const Rank& rank) { return rank.agreed == count; });
  }
  std::size_t most_bytes() const { return std::ranges::max(bytes_of_leader_); }

 private:
  void exchange(std::vector<std::string>& of_host) {
    for (std::size_t index = 0; index < schedules_.front().size(); ++index) {
      const std::vector<std::string> before = of_host;
      for (int host = 0; host < std::ssize(of_host); ++host) {
        const Hop& hop = schedules_[host][index];
        bytes_of_leader_[host] += hop.sent.size * before[host].size();
        if (hop.received.size == 0) continue;
        bytes_of_leader_[host] += before[hop.peer].size();
        of_host[host] = hop.arrival == Hop::Arrival::kReplaces
                            ? before[hop.peer]
                            : merge_messages(before[std::min(host, hop.peer)],
                                             before[std::max(host, hop.peer)]);
      }
    }
  }

  std::deque<Rank> ranks_;
  std::vector<Schedule> schedules_;
  std::vector<std::size_t> bytes_of_leader_;
};

std::size_t control_bytes(int hosts, bool is_shuffled) {
  Job job(hosts);
  job.step(is_shuffled);
  job.step(is_shuffled);  // From the cache.
  REQUIRE(job.all_agreed_on(std::size_t{2} * kTensors));
  return job.most_bytes();
}

// From 8 hosts to 512, the logarithm triples and the job grows 64 times. A rank's number takes two
// bytes beyond 127, which may double a message.
TEST_CASE("control traffic grows with the logarithm of the job, up to 4096 ranks", "[growth]") {
  const bool is_shuffled = GENERATE(false, true);
  const std::size_t small = control_bytes(8, is_shuffled);
  const std::size_t large = control_bytes(512, is_shuffled);
  const std::size_t uneven = control_bytes(511, is_shuffled);
  CAPTURE(is_shuffled, small, large, uneven);
  CHECK(std::max(large, uneven) <= 6 * small);
}

TEST_CASE("connections grow with the logarithm of the hosts, up to 4096", "[growth]") {
  for (const int hosts : {2, 3, 8, 100, 511, 512, 3000, 4095, 4096}) {
    std::size_t most = 0;
    for (int host = 0; host < hosts; ++host) {
      most = std::max(most, Hypercube::neighbours_in_any_turn(hosts, host).size());
    }
    const std::size_t logarithm = std::bit_width(static_cast<unsigned>(hosts)) - 1;
    CAPTURE(hosts);
    CHECK(most <= (std::has_single_bit(static_cast<unsigned>(hosts)) ? 1 : 2) * logarithm);
  }
}

}  // namespace
}  // namespace hvd::testing
