#include "net/connector.h"

#include <fmt/core.h>

#include <set>
#include <utility>

#include "common/thread.h"
#include "common/wire.h"
#include "net/blocking_io.h"
#include "net/dial.h"
#include "net/frame.h"

namespace hvd {
namespace {

constexpr std::chrono::milliseconds kLookPeriod{250};
// An attempt that takes longer has met an outage, and a new one is quicker than TCP's backoff.
constexpr std::chrono::seconds kAttemptLimit{2};
// Connecting and proving the secret take fewer round trips than this.
constexpr int kRoundTripsPerAttempt = 8;
// The shortest time between attempts, for those that fail at once.
constexpr std::chrono::milliseconds kRedialDelay{250};

// The caller's first frame.
struct Hello {
  std::string name;
  std::uint64_t attempt = 0;
  bool is_resuming = false;
};
auto fields_of(Hello& it) { return std::tie(it.name, it.attempt, it.is_resuming); }

// The caller sends nothing more until it has an answer, so this cannot read too far.
Hello read_hello(const Descriptor& socket, const WaitLimit& wait_limit) {
  constexpr std::size_t kLongestHello = 4096;
  FrameDecoder decoder(kLongestHello);
  while (true) {
    const std::string bytes = receive_some(socket, kLongestHello, wait_limit);
    if (bytes.empty()) throw Error(ErrorKind::kTransport, "the caller hung up");
    decoder.feed(bytes);
    if (const auto frame = decoder.next()) return decode_record<Hello>(*frame);
  }
}

}  // namespace

Connector::Connector(std::string host, std::chrono::seconds silence_limit, Log log)
    : silence_limit_(silence_limit), log_(std::move(log)), address_{.host = std::move(host)} {}

Connector::~Connector() {
  listener_.reset();
  Lock lock(mutex_);
  is_closing_ = true;
  lock.unlock();
  closing_.notify_all();
  if (watcher_.joinable()) watcher_.join();
  for (Task& task : tasks_) task.thread.join();
}

const ConnectorAddress& Connector::listen() {
  std::call_once(listens_, [this] {
    const Secret secret = Secret::generate();
    listener_.emplace("hvd-listen", Endpoint::resolve(address_.host, 0).front(), secret, log_,
                      [this](Descriptor socket) {
                        const auto fresh = std::make_shared<Descriptor>(std::move(socket));
                        const Lock lock(mutex_);
                        try {
                          start_task("hvd-answer", [this, fresh] { answer(std::move(*fresh)); });
                        } catch (const std::system_error&) {
                          fresh->close();  // There is no thread for it. The caller tries again.
                        }
                      });
    address_.port = listener_->port();
    address_.secret = secret.text();
  });
  return address_;
}

Connector::Socket Connector::dial(const ConnectorAddress& callee, const std::string& name) {
  auto socket = std::make_shared<ResumableSocket>(silence_limit_);
  const Lock lock(mutex_);
  start_dialling(dialled_.emplace_back(Dialled{callee, name, socket}), socket);
  return socket;
}

Connector::Socket Connector::accept(const std::string& name) {
  const Lock lock(mutex_);
  Accepted& stream = accepted_[name];
  if (stream.unclaimed) return std::move(stream.unclaimed);
  auto socket = std::make_shared<ResumableSocket>(silence_limit_);
  stream.socket = socket;
  return socket;
}

void Connector::on_unexpected(std::function<void(const std::string&)> notify) {
  const Lock lock(notify_mutex_);
  on_unexpected_ = std::move(notify);
}

// Each connection is made on a thread of its own, so that one that hangs delays no other. Call this
// with the mutex held.
void Connector::start_task(const char* name, std::function<void()> body) {
  if (!watcher_.joinable()) watcher_ = start_thread("hvd-link-watch", [this] { watch(); });
  std::list<Task> added(1);
  added.front().thread = start_thread(name, [this, &task = added.front(), run = std::move(body)] {
    run();
    const Lock lock(mutex_);
    task.has_ended = true;
  });
  tasks_.splice(tasks_.end(), added);
}

WaitLimit Connector::limit_of(Deadline deadline, const ResumableSocket* socket) {
  return {deadline, [this, socket] {
            const Lock lock(mutex_);
            if (is_closing_ || (socket != nullptr && socket->is_closed())) {
              throw Error(ErrorKind::kInterrupted, "the stream is closed");
            }
          }};
}

void Connector::watch() {
  Lock lock(mutex_);
  while (!closing_.wait_for(lock, kLookPeriod, [this] { return is_closing_; })) {
    tasks_.remove_if([](Task& task) {
      if (task.has_ended) task.thread.join();
      return task.has_ended;
    });
    dialled_.remove_if([](const Dialled& it) { return it.socket.expired() && !it.is_dialling; });
    std::erase_if(accepted_, [](const auto& entry) {
      const Accepted& stream = entry.second;
      return stream.socket.expired() || (stream.unclaimed && stream.unclaimed->is_abandoned());
    });
    for (const auto& [name, stream] : accepted_) look_after(stream.socket.lock());
    for (const Dialled& stream : dialled_) look_after(stream.socket.lock());
    try {
      look_for_outages();
    } catch (const std::system_error&) {
      continue;  // There is no thread for dialling now. The next look tries again.
    }
  }
}

// A silence normally fails the owner's job first, but not if the peer has left that job.
void Connector::look_after(const Socket& socket) const {
  constexpr std::chrono::seconds kGrace{3};
  if (!socket) return;
  socket->tidy();
  if (socket->silence() < silence_limit_ + kGrace) return;
  socket->fail({ErrorKind::kTransport,
                fmt::format("the link to it has carried nothing for {} s", silence_limit_.count()),
                ETIMEDOUT});
}

// A stream whose window is full sends nothing that could go unanswered. So one silent stream
// renews all those to the same host.
void Connector::look_for_outages() {
  std::set<std::string> silent_hosts;
  for (Dialled& stream : dialled_) {
    const Socket socket = stream.socket.lock();
    if (!socket || stream.is_given_up || stream.is_dialling) continue;
    const bool is_suspect = socket->suspects_outage();
    if (std::exchange(stream.was_suspect, is_suspect) && is_suspect) {
      silent_hosts.insert(stream.callee.host);
    }
  }
  for (Dialled& stream : dialled_) {
    if (stream.is_given_up || stream.is_dialling || !silent_hosts.contains(stream.callee.host)) {
      continue;
    }
    if (Socket socket = stream.socket.lock()) start_dialling(stream, std::move(socket));
  }
}

void Connector::start_dialling(Dialled& stream, Socket socket) {
  start_task("hvd-dial", [this, &stream, socket = std::move(socket)] {
    bool is_given_up = false;
    try {
      is_given_up = !dial_until_connected(stream, *socket);
    } catch (const std::exception& fault) {
      socket->fail(Error(ErrorKind::kTransport, fault.what()));
      is_given_up = true;
    }
    Lock lock(mutex_);
    stream.is_given_up = is_given_up;
    stream.is_dialling = stream.was_suspect = false;
    lock.unlock();
    try {
      socket->catch_up(limit_of(Deadline::never()));
    } catch (const Error&) {
      return;  // The connector is closing.
    }
  });
  stream.is_dialling = true;
}

// Returns false if the callee has closed the stream. A stream that has been connected is dialled
// for as long as its owner keeps it.
bool Connector::dial_until_connected(Dialled& stream, ResumableSocket& socket) {
  const Endpoint endpoint = Endpoint::resolve(stream.callee.host, stream.callee.port).front();
  const bool is_resuming = socket.has_started();
  const WaitLimit overall = limit_of(Deadline::after(silence_limit_), &socket);
  const auto patience =
      std::max<Clock::duration>(kAttemptLimit, kRoundTripsPerAttempt * socket.round_trip());
  while (true) {
    const WaitLimit pause = limit_of(Deadline::after(kRedialDelay), &socket);
    try {
      Descriptor fresh = hvd::dial(endpoint, Secret(stream.callee.secret),
                                   limit_of(Deadline::after(patience), &socket));
      std::string hello;
      append_frame(hello, encode_record(Hello{stream.name, ++stream.attempts, is_resuming}));
      if (socket.resume_as_caller(std::move(fresh), hello,
                                  limit_of(Deadline::after(patience), &socket))) {
        return true;
      }
      if (is_resuming) return false;
      throw Error(ErrorKind::kProtocol, "it has closed the stream");
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kInterrupted) throw;
      // Another listener may have the callee's port by now. A refusal may also come from a
      // firewall.
      const bool is_gone = error.kind() == ErrorKind::kProtocol;
      if (is_gone || error.code() == ECONNREFUSED) socket.stay_as_caller();
      if (is_resuming && is_gone) return false;
      if (!is_resuming && !(may_be_outage(error) && overall.has_time_left())) {
        throw Error(ErrorKind::kTransport, fmt::format("no connection to {}", error.what()));
      }
    }
    do {
      std::this_thread::sleep_for(pause.next_sleep());
    } while (pause.has_time_left());
  }
}

void Connector::answer(Descriptor fresh) try {
  const Hello hello = read_hello(fresh, limit_of(Deadline::after(silence_limit_)));
  Lock lock(mutex_);
  Accepted& stream = accepted_[hello.name];
  Socket socket = stream.socket.lock();
  const bool is_unexpected = !socket;
  if (is_unexpected && hello.is_resuming) return ResumableSocket::refuse(fresh);
  if (is_unexpected) {
    stream.socket = stream.unclaimed = socket = std::make_shared<ResumableSocket>(silence_limit_);
  }
  lock.unlock();
  socket->resume_as_callee(std::move(fresh), hello.attempt);
  if (is_unexpected) {
    const Lock notifying(notify_mutex_);
    if (on_unexpected_) on_unexpected_(hello.name);
  }
  socket->catch_up(limit_of(Deadline::never()));
} catch (const Error&) {
  return;  // The caller has given up this attempt, or the connector is closing.
}

}  // namespace hvd
