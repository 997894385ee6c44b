#include "rendezvous/session.h"

#include <fmt/core.h>

#include <utility>

#include <asio/io_context.hpp>
#include <asio/post.hpp>

#include "common/environment.h"
#include "common/thread.h"
#include "rendezvous/network/parallel_dial.h"

namespace hvd {
namespace {

// The goodbye is a courtesy: a launcher that is stopped must not keep its ranks from exiting.
constexpr std::chrono::seconds kFarewellLimit{5};

Descriptor reach(const RendezvousAddress& address, const Patience& patience) {
  try {
    return dial_first(split_list(address.host), address.port, address.secret, patience).socket;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInterrupted) throw;
    throw Error(ErrorKind::kJobFailed,
                fmt::format("cannot join the job, whose rendezvous server is at {}", error.what()));
  }
}

}  // namespace

Session::Session(RendezvousAddress address, const Join& join, const Patience& patience,
                 std::optional<std::chrono::seconds> start_limit)
    : address_(std::move(address)), loop_(std::make_unique<asio::io_context>(1)) {
  connect(patience);
  try {
    send(join);
    Deadline limit = start_limit ? Deadline::after(*start_limit) : Deadline::never();
    const auto check = [&] {
      if (patience.check) patience.check();
      if (!limit.has_passed()) return;
      send(TimeOut{static_cast<int>(start_limit->count())});
      limit = Deadline::never();
    };
    std::unique_lock lock(mutex_);
    await(lock, [this] { return !welcome_.host_of_rank.empty(); }, check);
  } catch (...) {
    abandon();
    throw;
  }
}

Session::~Session() { abandon(); }

void Session::connect(const Patience& patience) {
  Descriptor socket = reach(address_, patience);
  local_address_ = Endpoint::of(socket).host();
  const auto on_frame = [this](std::string_view frame) { receive(decode_server_message(frame)); };
  const auto on_close = [this](const std::string& reason) { on_connection_end(reason); };
  channel_ = std::make_unique<Channel>(*loop_, std::move(socket), kMaxRendezvousFrame,
                                       Channel::Handlers{on_frame, on_close});
  thread_ = start_thread("hvd-session", [this] { loop_->run(); });
}

std::string Session::describe(int rank) const {
  return describe_rank(rank, welcome_.host_names.at(welcome_.host_of_rank.at(rank)));
}

void Session::put(std::string key, std::string value) {
  send(Put{std::move(key), std::move(value)});
}

std::string Session::get(const std::string& key, const std::function<void()>& check) {
  send(Get{key});
  return await_value(key, check);
}

std::string Session::vote(const std::string& key, int quorum, std::string objection,
                          const std::function<void()>& check) {
  send(Vote{key, quorum, std::move(objection)});
  return await_value(key, check);
}

std::string Session::await_value(const std::string& key, const std::function<void()>& check) {
  std::unique_lock lock(mutex_);
  await(lock, [&] { return values_.contains(key); }, check);
  return values_.at(key);
}

Session::Watch Session::watch(Watcher watcher) {
  const std::scoped_lock lock(watch_mutex_);
  for (const Ending& ending : endings_) watcher(ending);
  const auto position = watchers_.insert(watchers_.end(), std::move(watcher));
  return {this, [this, position](void*) {
            const std::scoped_lock removal(watch_mutex_);
            watchers_.erase(position);
          }};
}

void Session::report_failure(std::string cause) { send(ReportFailure{std::move(cause)}); }

void Session::leave(std::string progress) {
  if (!thread_.joinable()) return;
  send(Leave{std::move(progress)});
  {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kFarewellLimit, [this] { return has_parted_; });
  }
  loop_->stop();
  thread_.join();
  channel_.reset();
}

void Session::abandon() {
  if (!thread_.joinable()) return;
  report_failure("gave up during init");
  leave("");
}

void Session::send(const RankMessage& message) {
  asio::post(*loop_, [this, frame = encode(message)] { channel_->send(frame); });
}

void Session::receive(ServerMessage message) {
  if (auto* left = std::get_if<PeerLeft>(&message)) {
    has_heard_departure_ = true;
    end({Error(ErrorKind::kShutDown,
               fmt::format("Horovod has been shut down: {} called shutdown() or reached the end of "
                           "its program. If it raised an exception, that is the cause",
                           describe(left->rank))),
         std::move(left->progress)});
    return;
  }
  if (const auto* failed = std::get_if<JobFailed>(&message)) {
    end({Error(ErrorKind::kJobFailed, failed->cause)});
    return;
  }
  const std::scoped_lock lock(mutex_);
  if (auto* welcome = std::get_if<Welcome>(&message)) {
    welcome_ = std::move(*welcome);
  } else if (auto* value = std::get_if<Value>(&message)) {
    values_[value->key] = std::move(value->value);
  } else {
    has_parted_ = true;
  }
  changed_.notify_all();
}

void Session::on_connection_end(const std::string& reason) {
  const Error error(ErrorKind::kJobFailed,
                    fmt::format("the connection to the rendezvous server at {} ended: {}. The "
                                "server is part of horovodrun, or else of rank 0",
                                address_.host, reason));
  end({.error = error, .follows_departure = has_heard_departure_});
  receive(Farewell{});
}

// Ends the waits for the store. Returns whether this failure is the first.
bool Session::keep_failure(const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (failure_) return false;
  failure_ = error;
  changed_.notify_all();
  return true;
}

void Session::end(Ending ending) {
  if (!ending.progress && !keep_failure(ending.error)) return;
  const std::scoped_lock lock(watch_mutex_);
  for (const Watcher& watcher : watchers_) watcher(ending);
  endings_.push_back(std::move(ending));
}

void Session::await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& condition,
                    const std::function<void()>& check) {
  while (!condition()) {
    if (failure_) throw Error(*failure_);
    if (changed_.wait_for(lock, Patience::kCheckPeriod) == std::cv_status::timeout && check) {
      // The check may run the user's code, which must not hold up our thread.
      lock.unlock();
      check();
      lock.lock();
    }
  }
}

}  // namespace hvd
