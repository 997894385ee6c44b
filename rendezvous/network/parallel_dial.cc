#include "rendezvous/network/parallel_dial.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "common/error.h"
#include "common/scope_exit.h"
#include "common/thread.h"

namespace hvd {
namespace {

DialOutcome try_dial(const Endpoint& endpoint, const Secret& secret, const Patience& patience) {
  try {
    return {.socket = dial(endpoint, secret, patience)};
  } catch (const Error& error) {
    return {.reason = error.what(), .was_cut_short = error.kind() == ErrorKind::kInterrupted};
  }
}

}  // namespace

std::vector<DialOutcome> dial_all(const std::vector<Endpoint>& endpoints, const Secret& secret,
                                  const Patience& patience, const Linger& linger) {
  std::vector<DialOutcome> outcomes(endpoints.size());
  std::mutex mutex;
  std::condition_variable changed;
  std::size_t unfinished = endpoints.size();
  Clock::time_point cut_off = Clock::time_point::max();
  std::atomic<bool> is_over = false;
  const Patience until_over{patience.deadline, [&] {
                              if (is_over) throw Error(ErrorKind::kInterrupted, "no answer yet");
                            }};
  std::vector<std::thread> threads;
  threads.reserve(endpoints.size());
  {
    const ScopeExit join([&] {
      is_over = true;
      for (std::thread& thread : threads) thread.join();
    });
    for (std::size_t index = 0; index < endpoints.size(); ++index) {
      threads.push_back(start_thread("hvd-dial", [&, index, until_over] {
        outcomes[index] = try_dial(endpoints[index], secret, until_over);
        const std::scoped_lock lock(mutex);
        if (outcomes[index].socket) cut_off = std::min(cut_off, Clock::now() + linger(index));
        --unfinished;
        changed.notify_one();
      }));
    }
    std::unique_lock lock(mutex);
    while (unfinished > 0 && Clock::now() < cut_off) {
      const auto nap_end = std::min(cut_off, Clock::now() + Patience::kCheckPeriod);
      if (changed.wait_until(lock, nap_end) == std::cv_status::no_timeout || !patience.check)
        continue;
      lock.unlock();
      patience.check();
      lock.lock();
    }
  }
  return outcomes;
}

Reached dial_first(const std::vector<std::string>& hosts, std::uint16_t port, const Secret& secret,
                   const Patience& patience) {
  std::vector<Endpoint> endpoints;
  std::vector<std::string> failures;
  for (const std::string& host : hosts) {
    try {
      for (const Endpoint& endpoint : Endpoint::resolve(host, port)) endpoints.push_back(endpoint);
    } catch (const Error& error) {
      failures.push_back(fmt::format("{} ({})", host, error.what()));
    }
  }
  const auto no_longer = [](std::size_t /*answered*/) { return Clock::duration{}; };
  std::vector<DialOutcome> outcomes = dial_all(endpoints, secret, patience, no_longer);
  for (std::size_t index = 0; index < outcomes.size(); ++index) {
    if (outcomes[index].socket) return {std::move(outcomes[index].socket), endpoints[index].host()};
    failures.push_back(fmt::format("{} ({})", endpoints[index].describe(), outcomes[index].reason));
  }
  throw Error(ErrorKind::kTransport, fmt::format("{}", fmt::join(failures, ", ")));
}

}  // namespace hvd
