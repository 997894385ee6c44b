#include "net/dial.h"

#include <fmt/format.h>

#include <algorithm>
#include <asio/generic/stream_protocol.hpp>
#include <asio/io_context.hpp>
#include <asio/steady_timer.hpp>
#include <deque>

#include "net/handshake.h"
#include "net/link_health.h"

namespace hvd {
namespace {

// A listener drops members only when it is overloaded, so dialling again at once would not help.
constexpr std::chrono::milliseconds kRedialDelay{20};

// One outgoing connection on an event loop: it connects, and then runs the client's side of the
// handshake if it has a secret.
class Attempt {
 public:
  Attempt(asio::io_context& loop, const Endpoint& endpoint, const Secret* secret,
          std::function<void(bool has_succeeded)> on_end)
      : endpoint_(endpoint),
        secret_(secret),
        on_end_(std::move(on_end)),
        socket_(loop),
        timer_(loop) {
    step([this] { connect(); });
  }

  // If the attempt has not ended, the error says whether it timed out or was abandoned.
  DialOutcome take_outcome(bool has_timed_out) {
    if (outcome_.socket || outcome_.error) return std::move(outcome_);
    if (!has_timed_out) return {.error = Error(ErrorKind::kInterrupted, "no answer yet")};
    return {.error = Error(ErrorKind::kTransport, was_dropped_
                                                      ? "it kept hanging up during the handshake"
                                                      : "it did not answer in time")};
  }

 private:
  void connect() {
    const asio::generic::stream_protocol::endpoint peer(endpoint_.address(), endpoint_.length());
    // Asio would open a socket that is not close-on-exec.
    Descriptor socket = endpoint_.open_socket();
    socket_.assign(peer.protocol(), socket.get());
    socket.release();
    socket_.async_connect(peer, [this](asio::error_code error) {
      step([&] {
        if (error && secret_ == nullptr) throw Error(ErrorKind::kSystem, error.message());
        if (error) throw system_error("connect", error.value());
        if (found_backlog_full()) return redial();
        if (secret_ == nullptr) return succeed();
        // A listener that closes just now forgets the connection without a reset, and we would
        // wait for its greeting in vain. A keepalive probe provokes the reset.
        probe_when_idle(socket_.native_handle(), std::chrono::seconds(1));
        received_.clear();
        receive();
      });
    });
  }

  // A Unix socket then fails with EAGAIN, which Asio reports as success.
  bool found_backlog_full() const {
    if (endpoint_.address()->sa_family != AF_UNIX) return false;
    asio::error_code error;
    socket_.remote_endpoint(error);
    return error == asio::error::not_connected;
  }

  // Reads no more than the greeting and the verdict: what follows belongs to the caller.
  void receive() {
    const std::size_t had = received_.size();
    received_.resize(had < kGreetingBytes ? kGreetingBytes : kGreetingBytes + kVerdictBytes);
    socket_.async_read_some(asio::buffer(received_) + had,
                            [this, had](asio::error_code error, std::size_t count) {
                              received_.resize(had + count);
                              step([&] { error ? redial() : continue_handshake(); });
                            });
  }

  void continue_handshake() {
    const std::string_view greeting = std::string_view(received_).substr(0, kGreetingBytes);
    // Check even a partial greeting, since another kind of server may send less and then wait.
    check_greeting(greeting);
    if (received_.size() == kGreetingBytes) {
      was_dropped_ = false;
      answer_ = make_answer(*secret_, greeting);
      // A new socket always has room for these few bytes, and a dead one fails its next read.
      ::send(socket_.native_handle(), answer_.data(), answer_.size(), MSG_NOSIGNAL);
    } else if (received_.size() == kGreetingBytes + kVerdictBytes) {
      check_verdict(*secret_, greeting, answer_, received_.substr(kGreetingBytes));
      stop_probing(socket_.native_handle());
      return succeed();
    }
    receive();
  }

  void redial() {
    was_dropped_ = true;
    socket_.close();
    timer_.expires_after(kRedialDelay);
    timer_.async_wait([this](asio::error_code) { step([this] { connect(); }); });
  }

  void succeed() {
    outcome_.socket = Descriptor(socket_.release());
    on_end_(true);
  }

  // An Error in any step ends the attempt.
  void step(const std::function<void()>& action) {
    try {
      action();
    } catch (const Error& error) {
      outcome_.error = error;
      on_end_(false);
    }
  }

  Endpoint endpoint_;
  const Secret* secret_;
  std::function<void(bool)> on_end_;
  asio::generic::stream_protocol::socket socket_;
  asio::steady_timer timer_;
  std::string received_;
  std::string answer_;
  bool was_dropped_ = false;
  DialOutcome outcome_;
};

std::vector<DialOutcome> run_attempts(const std::vector<Endpoint>& endpoints, const Secret* secret,
                                      const WaitLimit& wait_limit, const Linger& linger) try {
  asio::io_context loop(1);
  std::deque<Attempt> attempts;
  std::size_t unfinished = endpoints.size();
  Clock::time_point cut_off = Clock::time_point::max();
  for (const Endpoint& endpoint : endpoints) {
    attempts.emplace_back(loop, endpoint, secret, [&, index = attempts.size()](bool has_succeeded) {
      --unfinished;
      if (has_succeeded && linger) cut_off = std::min(cut_off, Clock::now() + linger(index));
    });
  }

  const auto is_over = [&] { return unfinished == 0 || Clock::now() >= cut_off; };
  do {
    const Clock::time_point next_check = Clock::now() + wait_limit.next_sleep();
    while (unfinished > 0 && loop.run_one_until(std::min(next_check, cut_off)) > 0) {
    }
  } while (!is_over() && wait_limit.has_time_left());

  const bool has_timed_out = !is_over();
  std::vector<DialOutcome> outcomes;
  outcomes.reserve(attempts.size());
  for (Attempt& attempt : attempts) outcomes.push_back(attempt.take_outcome(has_timed_out));
  return outcomes;
} catch (const asio::system_error& error) {  // The event loop needs descriptors too.
  std::vector<DialOutcome> outcomes(endpoints.size());
  for (DialOutcome& outcome : outcomes)
    outcome.error = system_error("connect", error.code().value());
  return outcomes;
}

Descriptor run_attempt(const Endpoint& endpoint, const Secret* secret,
                       const WaitLimit& wait_limit) {
  DialOutcome outcome = std::move(run_attempts({endpoint}, secret, wait_limit, nullptr).front());
  if (outcome.error) throw Error(*outcome.error);
  return std::move(outcome.socket);
}

}  // namespace

Descriptor connect_to(const Endpoint& endpoint, const WaitLimit& wait_limit) {
  return run_attempt(endpoint, nullptr, wait_limit);
}

Descriptor dial(const Endpoint& endpoint, const Secret& secret, const WaitLimit& wait_limit) {
  return run_attempt(endpoint, &secret, wait_limit);
}

std::vector<DialOutcome> dial_all(const std::vector<Endpoint>& endpoints, const Secret& secret,
                                  const WaitLimit& wait_limit, const Linger& linger) {
  return run_attempts(endpoints, &secret, wait_limit, linger);
}

Reached dial_first(const std::vector<std::string>& hosts, std::uint16_t port, const Secret& secret,
                   const WaitLimit& wait_limit) {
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
  std::vector<DialOutcome> outcomes = dial_all(endpoints, secret, wait_limit, no_longer);
  for (std::size_t index = 0; index < outcomes.size(); ++index) {
    if (outcomes[index].socket) return {std::move(outcomes[index].socket), endpoints[index].host()};
    failures.push_back(
        fmt::format("{} ({})", endpoints[index].describe(), outcomes[index].reason()));
  }
  throw Error(ErrorKind::kTransport, fmt::format("{}", fmt::join(failures, ", ")));
}

}  // namespace hvd
