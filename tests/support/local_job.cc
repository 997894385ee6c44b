#include "support/local_job.h"

#include <fmt/core.h>

#include <utility>

#include <asio/io_context.hpp>
#include <asio/post.hpp>
#include <cstdlib>
#include <future>
#include <stdexcept>
#include <vector>

#include "common/thread.h"

namespace hvd::testing {
namespace {

constexpr std::chrono::seconds kStragglerLimit{30};

std::string text_of(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception of an unknown type";
  }
}

}  // namespace

LocalJob::LocalJob(int size)
    : address_{.host = "127.0.0.1", .secret = Secret::generate()},
      loop_(std::make_unique<asio::io_context>(1)),
      server_(*loop_, Endpoint::loopback(), address_.secret, size, Log()) {
  address_.port = server_.port();
  thread_ = start_thread("test-server", [this] { loop_->run(); });
}

LocalJob::~LocalJob() {
  loop_->stop();
  thread_.join();
}

void LocalJob::rank_exited(int rank, const std::string& how) {
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> known = done->get_future();
  asio::post(*loop_, [this, rank, how, done] {
    server_.rank_exited(rank, "localhost", how);
    done->set_value();
  });
  known.wait();
}

void run_ranks(int size, const std::function<void(int rank)>& body) {
  std::mutex mutex;
  std::condition_variable changed;
  std::exception_ptr first;
  int running = size;
  std::vector<std::thread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.push_back(start_thread("test-rank", [&, rank] {
      std::exception_ptr thrown;
      try {
        body(rank);
      } catch (...) {
        thrown = std::current_exception();
      }
      const std::scoped_lock lock(mutex);
      if (!first) first = std::move(thrown);
      --running;
      changed.notify_all();
    }));
  }
  {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return running == 0 || first; });
    if (!changed.wait_for(lock, kStragglerLimit, [&] { return running == 0; })) {
      fmt::print(stderr, "a rank threw, and {} others hang: {}\n", running, text_of(first));
      std::abort();
    }
  }
  for (std::thread& thread : threads) thread.join();
  if (first) std::rethrow_exception(first);
}

void expect(bool holds, std::string_view message, const char* file, int line) {
  if (!holds) throw std::logic_error(fmt::format("{}:{}: {}", file, line, message));
}

Error error_of(const std::function<void()>& action, const char* file, int line) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  throw std::logic_error(fmt::format("{}:{}: no Error was thrown", file, line));
}

}  // namespace hvd::testing
