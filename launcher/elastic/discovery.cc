#include "launcher/elastic/discovery.h"

#include <atomic>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "common/thread.h"
#include "launcher/elastic/discovery_script.h"

namespace hvd::launcher {
namespace {

constexpr std::chrono::seconds kPause{1};

}  // namespace

class Discovery::State : public std::enable_shared_from_this<State> {
 public:
  State(EventLoop& loop, Options options, std::chrono::seconds time_limit, Handlers handlers)
      : options_(std::move(options)),
        script_(options_.elastic, time_limit),
        post_(loop.poster()),
        handlers_(std::move(handlers)) {}

  void run() {
    while (!is_over_) {
      try {
        report(script_.run());
        last_error_.clear();
      } catch (const std::exception& error) {
        report_failure(error.what());
      }
      std::this_thread::sleep_for(kPause);
    }
  }

  void stop() {
    is_over_ = true;
    script_.cancel();
  }

 private:
  void report(std::vector<Host> hosts) {
    if (hosts == last_hosts_) return;
    std::set<std::pair<std::string, std::string>> known;
    for (const Host& host : last_hosts_.value_or(std::vector<Host>()))
      known.emplace(host.name, host.user);
    Layout fresh;
    for (const Host& host : hosts) {
      if (!known.contains({host.name, host.user}))
        fresh.push_back({.name = host.name, .user = host.user});
    }
    deliver([this, hosts, routes = plan_routes(options_, fresh, Environment::current())] {
      handlers_.on_hosts(hosts, routes);
    });
    last_hosts_ = std::move(hosts);
  }

  void report_failure(const std::string& error) {
    if (std::exchange(last_error_, error) == error) return;
    deliver([this, error, is_first = !last_hosts_] { handlers_.on_failure(error, is_first); });
  }

  void deliver(Task task) {
    post_([self = shared_from_this(), run = std::move(task)] {
      if (!self->is_over_) run();
    });
  }

  const Options options_;
  DiscoveryScript script_;
  const EventLoop::Poster post_;
  const Handlers handlers_;
  std::atomic<bool> is_over_ = false;

  // Only the discovery thread uses these.
  std::optional<std::vector<Host>> last_hosts_;
  std::string last_error_;
};

Discovery::Discovery(EventLoop& loop, const Options& options, std::chrono::seconds time_limit,
                     Handlers handlers)
    : state_(std::make_shared<State>(loop, options, time_limit, std::move(handlers))) {
  start_thread("hvd-discovery", [state = state_] { state->run(); }).detach();
}

Discovery::~Discovery() { state_->stop(); }

}  // namespace hvd::launcher
