#include "rendezvous/session.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/ioctl.h>

#include <asio/io_context.hpp>
#include <asio/post.hpp>
#include <utility>

#include "common/environment.h"
#include "common/overloaded.h"
#include "common/thread.h"
#include "common/wire.h"
#include "net/dial.h"

namespace hvd {
namespace {

// A launcher that is stopped cannot acknowledge a Leave, and must not keep its ranks from exiting.
constexpr std::chrono::seconds kLeaveAckLimit{5};
constexpr std::chrono::seconds kAnswerLimit{5};
// A timeline's disk may hang, and must not stop the job.
constexpr std::chrono::seconds kTimelineLimit{30};
// Round trips that measure the clock offset: when a recording starts, and at each heartbeat.
constexpr int kFirstClockReadings = 8;
constexpr int kLaterClockReadings = 2;

Reached reach(const RendezvousAddress& address, const WaitLimit& wait_limit) {
  try {
    return dial_encrypted(split_list(address.host), address.port, address.secret, wait_limit);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInterrupted) throw;
    throw Error(ErrorKind::kJobFailed,
                fmt::format("cannot join the job, whose rendezvous server is at {}", error.what()));
  }
}

Error departure_of(const std::string& peer) {
  return {ErrorKind::kShutDown,
          fmt::format("Horovod has been shut down: {} called shutdown() or reached the end of its "
                      "program. If it raised an exception, that is the cause",
                      peer)};
}

// Linux reserves a descriptor before it looks up the path, so this opens nothing either way.
bool lacks_descriptors() {
  return ::open("/dev/null/none", O_RDONLY | O_CLOEXEC) < 0 && errno == EMFILE;
}

}  // namespace

Session::Session(RendezvousAddress address, const Join& join, const WaitLimit& wait_limit,
                 std::optional<std::chrono::seconds> start_limit, StackSource stack_source)
    : address_(std::move(address)),
      silence_limit_(join.limits.silence_seconds),
      stack_source_(std::move(stack_source)),
      health_(silence_limit_),
      loop_(std::make_shared<asio::io_context>(1)) {
  connect(wait_limit);
  try {
    send(join);
    const WaitLimit limit{start_limit ? Deadline::after(*start_limit) : Deadline::never(),
                          wait_limit.check};
    const auto check = [&] {
      if (limit.has_time_left()) return;
      send(TimeOut{static_cast<int>(start_limit->count())});
      limit.deadline = Deadline::never();
    };
    std::unique_lock lock(mutex_);
    await(lock, [this] { return !welcome_.host_of_rank.empty(); }, check);
  } catch (...) {
    abandon();
    throw;
  }
}

Session::~Session() { abandon(); }

void Session::connect(const WaitLimit& wait_limit) {
  Reached server = reach(address_, wait_limit);
  local_address_ = Endpoint::of(server.connection.socket).host();
  ping_timeout_.emplace(*loop_, silence_limit_, [this] { on_silence(); });
  const auto on_frame = [this](std::string_view frame) { receive(decode_server_message(frame)); };
  const auto on_close = [this](const std::string& reason) { on_connection_end(reason); };
  const auto on_outage = [this](bool is_down) { is_link_down_ = is_down; };
  channel_ = std::make_unique<ResumableChannel>(
      *loop_, std::move(server), secret(), silence_limit_, kMaxRendezvousFrame,
      ResumableChannel::Handlers{on_frame, on_close, on_outage});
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

Interface Session::choose_address(const AddressSearch& search) {
  const std::vector<int>& hosts = welcome_.host_of_rank;
  const bool uses_loopback = is_loopback(local_address_);
  // If all hosts reach the server by loopback, they are names for one machine.
  if (welcome_.host_names.size() == 1 || vote("address/loopback", static_cast<int>(hosts.size()),
                                              uses_loopback ? "" : "no", search.check)
                                             .empty()) {
    return {.name = uses_loopback ? "lo" : "", .address = local_address_};
  }

  const auto first_rank_of = [&](int host) {
    return static_cast<int>(std::ranges::find(hosts, host) - hosts.begin());
  };
  const int host = hosts[welcome_.rank];
  const std::string key = fmt::format("address/chosen/{}", host);
  if (first_rank_of(host) == welcome_.rank) {
    try {
      put(key,
          encode_record(choose_host_address(*this, secret(), welcome_.host_names, host, search)));
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kTransport) throw;
      if (const auto* unreachable = dynamic_cast<const UnreachableHost*>(&error)) {
        for (const int suspect : unreachable->hosts) note_no_connection(first_rank_of(suspect));
      }
      // The server passes the failure to every rank, which ends the wait below.
      report_failure(fmt::format("cannot connect the hosts: {}", error.what()));
    }
  }
  return decode_record<Interface>(get(key, search.check));
}

Session::Watch Session::watch(Watcher watcher) {
  const std::scoped_lock lock(watch_mutex_);
  for (const GenerationEnd& ending : endings_) watcher(ending);
  const auto position = watchers_.insert(watchers_.end(), std::move(watcher));
  return {this, [this, position](void*) {
            const std::scoped_lock removal(watch_mutex_);
            watchers_.erase(position);
          }};
}

void Session::catch_up() {
  const auto has_caught_up = std::make_shared<bool>(false);
  after_arrived_messages([this, has_caught_up] {
    const std::scoped_lock lock(mutex_);
    *has_caught_up = true;
    changed_.notify_all();
  });
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return *has_caught_up || has_left_; });
}

// Once the socket is empty, the handler of the last read may still be in the loop's queue. So the
// action is queued behind it.
void Session::after_arrived_messages(std::function<void()> action) {
  asio::post(*loop_, [this, action = std::move(action)] {
    int unread = 0;
    if (ping_timeout_) ::ioctl(channel_->socket(), FIONREAD, &unread);
    unread > 0 ? after_arrived_messages(action) : asio::post(*loop_, action);
  });
}

void Session::report_failure(std::string cause) {
  const std::scoped_lock lock(mutex_);
  send(ReportFailure{std::move(cause), unconnected_});
}

std::optional<Error> Session::fail_job(std::string cause) {
  report_failure(std::move(cause));
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kRootCauseWait, [this] { return failure_.has_value(); });
  return failure_;
}

void Session::note_no_connection(int peer) {
  const std::scoped_lock lock(mutex_);
  unconnected_.push_back(peer);
}

Error Session::await_root_cause(const Error& fault) {
  std::unique_lock lock(mutex_);
  const auto has_failed = [this] { return failure_.has_value(); };
  const bool is_symptom = fault.kind() == ErrorKind::kTransport;
  if (is_symptom) changed_.wait_for(lock, kRootCauseWait, has_failed);
  if (failure_) return *failure_;
  lock.unlock();
  report_failure(fmt::format("failed during init: {}", fault.what()));
  if (!is_symptom) return fault;
  // The server may know why the peer did not answer.
  lock.lock();
  changed_.wait_for(lock, kRootCauseWait, has_failed);
  return failure_.value_or(Error(ErrorKind::kJobFailed, fault.what()));
}

void Session::report_interruption(std::string operation) {
  if (!has_reported_interruption_.exchange(true)) send(ReportInterruption{std::move(operation)});
}

void Session::report_state(bool has_committed) {
  std::atomic<bool>& has_reported = has_committed ? has_reported_commit_ : has_reported_sync_;
  if (!has_reported.exchange(true)) send(ReportState{has_committed});
}

std::vector<int> Session::find_missing(int process_set, std::uint64_t key) {
  std::unique_lock lock(mutex_);
  const std::string answer_key = fmt::format("missing/{}", question_count_++);
  send(AskMissing{answer_key, process_set, key});
  changed_.wait_for(lock, kAnswerLimit,
                    [&] { return values_.contains(answer_key) || failure_ || has_left_; });
  const auto answer = values_.extract(answer_key);
  return answer ? decode_record<std::vector<int>>(answer.mapped()) : std::vector<int>();
}

void Session::control_timeline(const TimelineRequest& request) {
  std::unique_lock lock(mutex_);
  const std::string answer_key = fmt::format("timeline/{}", question_count_++);
  asio::post(*loop_, [this] { send_events(); });
  send(ControlTimeline{answer_key, request});
  changed_.wait_for(lock, kTimelineLimit,
                    [&] { return values_.contains(answer_key) || has_left_; });
  values_.erase(answer_key);
}

void Session::declare_set(int id, std::vector<int> ranks) {
  send(DeclareSet{id, std::move(ranks)});
}

HostsChanged Session::hosts_changed() {
  const std::scoped_lock lock(mutex_);
  return hosts_changed_;
}

void Session::announce_departure(std::string progress) { send(Depart{std::move(progress)}); }

void Session::leave(std::string progress) {
  if (!thread_.joinable()) return;
  asio::post(*loop_, [this] { send_events(); });
  send(Leave{std::move(progress)});
  {
    std::unique_lock lock(mutex_);
    // If we left during an outage, the server would take us for frozen. The silence limit ends it.
    while (!changed_.wait_for(lock, kLeaveAckLimit, [this] { return has_left_; }) &&
           is_link_down_) {
    }
    has_left_ = true;
    changed_.notify_all();
  }
  loop_->stop();
  thread_.join();
  ping_timeout_.reset();
  channel_.reset();
}

void Session::abandon() {
  if (!thread_.joinable()) return;
  report_failure("gave up during init");
  leave("");
}

void Session::send(const RankMessage& message) {
  asio::post(*loop_,
             [this, frame = encode(message), is_leave = std::holds_alternative<Leave>(message)] {
               if (channel_ && !std::exchange(has_sent_leave_, has_sent_leave_ || is_leave)) {
                 channel_->send(frame);
               }
             });
}

// Only for the background thread.
void Session::send_now(const RankMessage& message) {
  if (channel_ && !has_sent_leave_) channel_->send(encode(message));
}

void Session::receive(ServerMessage message) {
  if (ping_timeout_) ping_timeout_->hear();
  const auto change = [this](const auto& action) {
    const std::scoped_lock lock(mutex_);
    action();
    changed_.notify_all();
  };
  std::visit(
      Overloaded{
          [&](Welcome& welcome) { change([&] { welcome_ = std::move(welcome); }); },
          [&](Value& value) { change([&] { values_[value.key] = std::move(value.value); }); },
          [&](LeaveAck) { change([&] { has_left_ = true; }); },
          [&](HostsChanged update) {
            change([&] {
              hosts_changed_.has_removals |= update.has_removals;
              hosts_changed_.has_additions |= update.has_additions;
            });
          },
          [&](PeerLeft& left) {
            has_heard_departure_ = true;
            end({departure_of(describe(left.rank)), std::move(left.progress), left.rank});
          },
          [&](const JobFailed& failed) {
            send_events();  // The launcher may soon kill this rank.
            end({Error(ErrorKind::kJobFailed, failed.cause)});
          },
          [&](const SetRecording& order) { set_recording(order); },
          [&](const ClockReading& reading) { note_clock(reading); },
          [&](const Dismissed& dismissed) {
            end({Error(ErrorKind::kRemoved,
                       "this process has been removed from elastic job: " + dismissed.reason)});
          },
          [&](Ping) { answer_ping(); }, [&](AskStacks) { answer_with_stacks(); }},
      message);
}

void Session::answer_ping() {
  // The next ping comes only after this heartbeat, so at most one batch is on its way.
  send_events();
  auto [activity, usage] = health_.sample();
  send(Heartbeat{std::move(activity), lacks_descriptors(), std::move(usage)});
  if (timeline_.is_on()) read_clock(kLaterClockReadings);
  if (const auto peer = health_.find_unreachable_peer()) send(ReportBrokenLink{*peer});
}

void Session::set_recording(const SetRecording& order) {
  timeline_.set_recording(order.is_on, order.marks_cycles);
  if (!order.is_on) return send_events(order.serial);
  unanswered_order_ = order.serial;
  read_clock(kFirstClockReadings);
}

void Session::read_clock(int count) {
  if (clock_readings_due_ == 0) send_now(ReadClock{to_timestamp(Clock::now())});
  clock_readings_due_ = std::max(clock_readings_due_, count);
}

void Session::note_clock(const ClockReading& reading) {
  clock_offset_.add_sample(reading.sent, reading.time, to_timestamp(Clock::now()));
  if (--clock_readings_due_ > 0) return send_now(ReadClock{to_timestamp(Clock::now())});
  if (const auto serial = std::exchange(unanswered_order_, std::nullopt)) send_events(*serial);
}

// Only this thread changes the welcome, so it needs no lock.
void Session::send_events(std::uint64_t serial) {
  TimelineBatch batch;
  if (clock_offset_.is_known()) {
    batch = timeline_.take(welcome_.rank, static_cast<int>(welcome_.host_of_rank.size()));
    batch.clock_offset = clock_offset_.value();
  }
  if (!batch.empty() || serial != 0) send_now(TimelineEvents{std::move(batch), serial});
}

void Session::answer_with_stacks() {
  if (!stack_source_) return send(Stacks{});
  // If the posted task runs, the session is still alive, since its destructor joins the loop's
  // thread.
  stack_source_([this, weak = std::weak_ptr(loop_)](std::string text) {
    const auto loop = weak.lock();
    if (loop) asio::post(*loop, [this, stacks = Stacks{std::move(text)}] { send(stacks); });
  });
}

void Session::on_silence() {
  if (!address_.is_in_rank_zero && channel_->silence() < silence_limit_) return;
  channel_.reset();
  const std::string server = address_.is_in_rank_zero
                                 ? "rank 0, which hosts the rendezvous server at"
                                 : "the host of horovodrun at";
  lose_server(fmt::format("{} {} has not answered for {} s: it is {}down, or the link to it is cut",
                          server, address_.host, silence_limit_.count(),
                          address_.is_in_rank_zero ? "stopped or frozen, its host is " : ""));
}

void Session::on_connection_end(const std::string& reason) {
  lose_server(
      fmt::format("the connection to the rendezvous server at {} ended: {}. The server is "
                  "part of horovodrun, or else of rank 0",
                  address_.host, reason));
}

void Session::lose_server(const std::string& cause) {
  ping_timeout_.reset();
  end({.error = Error(ErrorKind::kJobFailed, cause), .follows_departure = has_heard_departure_});
  receive(LeaveAck{});
}

void Session::end(GenerationEnd ending) {
  if (!ending.progress) {
    const std::scoped_lock lock(mutex_);
    if (failure_) return;
    failure_ = ending.error;
    changed_.notify_all();
  }
  const std::scoped_lock lock(watch_mutex_);
  for (const Watcher& watcher : watchers_) watcher(ending);
  endings_.push_back(std::move(ending));
}

void Session::await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& condition,
                    const std::function<void()>& check) {
  while (!condition()) {
    if (failure_) throw Error(*failure_);
    if (changed_.wait_for(lock, WaitLimit::kCheckPeriod) == std::cv_status::timeout && check) {
      // The check may run the user's code, which must not hold up our thread.
      lock.unlock();
      check();
      lock.lock();
    }
  }
}

}  // namespace hvd
