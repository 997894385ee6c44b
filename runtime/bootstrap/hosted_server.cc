#include "runtime/bootstrap/hosted_server.h"

#include <sys/resource.h>

#include <algorithm>
#include <asio/io_context.hpp>
#include <atomic>

#include "common/thread.h"
#include "rendezvous/network/interfaces.h"

namespace hvd {
namespace {

// The usual soft limit, which stays available to the rank's own program.
constexpr rlim_t kSpareDescriptors = 1024;

void make_room_for_connections(int count) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::clamp(kSpareDescriptors + count, limit.rlim_cur, limit.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

// Writes notices on a separate thread, since heartbeats must go on even if this rank's output is
// blocked. Notices are at least a second apart, so one is dropped if the last is still being
// written.
Server::NewsHandler notice_writer(const Log& log) {
  return [log, is_busy = std::make_shared<std::atomic<bool>>()](const News& news) {
    const auto* notice = std::get_if<news::Notice>(&news);
    if (notice == nullptr || is_busy->exchange(true)) return;
    start_thread("hvd-notice", [log, is_busy, own = *notice] {
      log.write(own.level, own.text);
      *is_busy = false;
    }).detach();
  };
}

}  // namespace

HostedServer::HostedServer(const Endpoint& endpoint, const Secret& secret, int job_size,
                           const Log& log)
    : loop_(std::make_unique<asio::io_context>(1)),
      server_(*loop_, endpoint, secret, job_size, log, notice_writer(log)) {
  make_room_for_connections(job_size);
  thread_ = start_thread("hvd-server", [this] { loop_->run(); });
}

HostedServer::~HostedServer() {
  loop_->stop();
  if (thread_.joinable()) thread_.join();
}

void HostedServer::serve_to_the_end() {
  loop_->stop();
  thread_.join();
  loop_->restart();
  // Use a new thread, so that the caller's signal mask stays as it is.
  start_thread("hvd-server", [this] {
    server_.rank_exited(0, own_host_name(), "has reached the end of its program");
    while (server_.has_members()) loop_->run_one();
  }).join();
}

}  // namespace hvd
