#include "net/dial.h"

#include <fmt/format.h>

#include <algorithm>
#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/system_error.hpp>
#include <cerrno>
#include <memory>

#include "net/dial_attempt.h"

namespace hvd {
namespace {

using Results = std::vector<DialAttempt::Result>;

Results run_attempts(const std::vector<Endpoint>& endpoints,
                     const std::optional<Credentials>& credentials, AfterHandshake after,
                     const WaitLimit& wait_limit, const Linger& linger) try {
  asio::io_context loop(1);
  const auto keep_running = asio::make_work_guard(loop);
  std::vector<std::unique_ptr<DialAttempt>> attempts(endpoints.size());  // Null once it has ended.
  Results results(endpoints.size());
  bool has_answer = false;
  Clock::time_point cut_off = Clock::time_point::max();
  const auto start = [&](std::size_t index) {
    const auto on_end = [&, index](DialAttempt::Result result) {
      has_answer |= !result.error;
      if (result.socket && linger) cut_off = std::min(cut_off, Clock::now() + linger(index));
      results[index] = std::move(result);
      attempts[index].reset();
    };
    attempts[index] =
        std::make_unique<DialAttempt>(loop, endpoints[index], credentials, after, on_end);
  };
  const auto is_unreachable = [](const DialAttempt::Result& result) {
    return result.error && may_be_outage(*result.error);
  };
  // A refusal is no reason to wait. But while we wait anyway, its listener may start.
  const auto deserves_retry = [&](const DialAttempt::Result& result) {
    const bool is_refused = result.error && result.error->code() == ECONNREFUSED;
    return !has_answer && (is_refused || is_unreachable(result));
  };
  const auto is_over = [&] {
    if (Clock::now() >= cut_off) return true;
    return std::ranges::all_of(attempts, std::logical_not()) &&
           (has_answer || std::ranges::none_of(results, is_unreachable));
  };

  for (std::size_t index = 0; index < results.size(); ++index) start(index);
  do {
    for (std::size_t index = 0; index < results.size(); ++index) {
      if (!attempts[index] && deserves_retry(results[index])) start(index);
    }
    const Clock::time_point next_check = Clock::now() + wait_limit.next_sleep();
    while (!is_over() && loop.run_one_until(std::min(next_check, cut_off)) > 0) {
    }
  } while (!is_over() && wait_limit.has_time_left());

  const bool has_timed_out = !is_over();
  for (std::size_t index = 0; index < results.size(); ++index) {
    if (results[index].socket || results[index].error) continue;
    results[index].error = has_timed_out ? attempts[index]->explain_timeout()
                                         : Error(ErrorKind::kInterrupted, "no answer yet");
  }
  return results;
} catch (const asio::system_error& error) {  // The event loop needs descriptors too.
  Results results(endpoints.size());
  for (auto& result : results) result.error = system_error("connect", error.code().value());
  return results;
}

std::string describe_failure(const Endpoint& endpoint, std::string_view reason) {
  return fmt::format("{} ({})", endpoint.describe(), reason);
}

}  // namespace

bool may_be_outage(const Error& error) {
  return error.kind() == ErrorKind::kTransport || error.code() == ENETUNREACH ||
         error.code() == EHOSTUNREACH;
}

Descriptor connect_to(const Endpoint& endpoint, const WaitLimit& wait_limit) {
  Results results =
      run_attempts({endpoint}, std::nullopt, AfterHandshake::kClear, wait_limit, nullptr);
  DialAttempt::Result& result = results.front();
  if (result.error) throw Error(*result.error);
  return std::move(result.socket);
}

Descriptor dial(const Endpoint& endpoint, const Secret& secret, const WaitLimit& wait_limit) {
  DialOutcome outcome = std::move(dial_all({endpoint}, secret, wait_limit, nullptr).front());
  if (!outcome.error) return std::move(outcome.socket);
  throw Error(outcome.error->kind(), describe_failure(endpoint, outcome.reason()),
              outcome.error->code());
}

std::vector<DialOutcome> dial_all(const std::vector<Endpoint>& endpoints, const Secret& secret,
                                  const WaitLimit& wait_limit, const Linger& linger) {
  std::vector<DialOutcome> outcomes;
  for (auto& result : run_attempts(endpoints, secret, AfterHandshake::kClear, wait_limit, linger)) {
    outcomes.push_back({std::move(result.socket), std::move(result.error)});
  }
  return outcomes;
}

Reached dial_encrypted(const std::vector<std::string>& hosts, std::uint16_t port,
                       const Credentials& credentials, const WaitLimit& wait_limit) {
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
  Results results =
      run_attempts(endpoints, credentials, AfterHandshake::kEncrypted, wait_limit, no_longer);
  for (std::size_t index = 0; index < results.size(); ++index) {
    auto& [socket, tls, error] = results[index];
    if (tls) return {{std::move(socket), std::move(*tls)}, endpoints[index]};
    if (error) failures.push_back(describe_failure(endpoints[index], error->what()));
  }
  throw Error(ErrorKind::kTransport, fmt::format("{}", fmt::join(failures, ", ")));
}

}  // namespace hvd
