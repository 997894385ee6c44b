#include "backends/point_to_point/point_to_point.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "backends/shm/shm_pipe.h"
#include "backends/tcp/tcp_pipe.h"
#include "common/thread.h"
#include "common/wire.h"

namespace hvd {

static auto fields_of(Envelope& it) {
  return std::tie(it.tag, it.format, it.size, it.is_on_device);
}

namespace {

// After the two greetings, a sender's text is either an envelope or this. The receiver answers it
// with the new credit.
constexpr std::string_view kAskForCredit;

// How long a message waits for its receive. Buffering it takes several times as long, and ranks
// that call send and recv together are rarely far apart.
std::chrono::microseconds patience_for(const Envelope& sent) {
  constexpr std::uint64_t kMicrosecondsPerMebibyte = 100;
  constexpr std::uint64_t kMostMebibytes = 200;
  const std::uint64_t mebibytes = sent.is_on_device ? 0 : std::min(sent.size >> 20, kMostMebibytes);
  return std::chrono::microseconds(mebibytes * kMicrosecondsPerMebibyte);
}

void spend(std::size_t& credit, const Envelope& sent) { credit -= std::min(credit, sent.size); }

}  // namespace

PointToPoint::PointToPoint(Group everybody, Options options)
    : everybody_(std::move(everybody)), options_(std::move(options)) {
  if (everybody_.session == nullptr || everybody_.size() == 1) return;
  const PipeHandler on_pipe = [this](std::unique_ptr<Pipe> pipe) { admit(std::move(pipe)); };
  bool has_neighbour = false;
  for (int rank = 0; rank < everybody_.size(); ++rank) has_neighbour |= shares_host_with(rank);
  auto tcp = make_tcp_pipe_connector(everybody_, on_pipe);
  const bool shares_memory = options_.allow_shared_memory && has_neighbour;
  auto shm = shares_memory ? make_shm_pipe_connector(everybody_, on_pipe) : nullptr;
  const Lock lock(mutex_);
  tcp_ = std::move(tcp);
  shm_ = std::move(shm);
  changed_.notify_all();
}

PointToPoint::~PointToPoint() { stop(); }

void PointToPoint::submit(std::unique_ptr<Request> request) {
  const Request::Terms& terms = request->terms();
  std::optional<BufferedMessage> to_self;
  if (terms.is_send && terms.peer == everybody_.rank) to_self = request->copy();
  Lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  request->posting = next_number_++;
  if (!terms.senders.empty()) return post_receive_from_any(lock, std::move(request));
  Peer& peer = peer_for(terms.peer);
  if (!terms.is_send) return post_receive(lock, peer, std::move(request));
  if (!to_self) return post_send(peer, std::move(request));
  deliver(lock, peer, std::move(*to_self));
  request->finish(nullptr);
}

void PointToPoint::post_receive(Lock& lock, Peer& peer, std::unique_ptr<Request> receive) {
  peer.has_receives.notify_one();
  if (auto message = peer.receive_queue.claim_message(receive->terms().envelope.tag)) {
    return open_and_finish(lock, std::move(*message), *receive);
  }
  if (peer.cannot_receive) throw Error(*peer.cannot_receive);
  peer.receive_queue.keep(std::move(receive));
}

// It connects to every sender, since only the end of a pipe tells that nothing more can come.
void PointToPoint::post_receive_from_any(Lock& lock, std::unique_ptr<Request> receive) {
  for (const int rank : receive->terms().senders) peer_for(rank).has_receives.notify_one();
  if (failure_) throw Error(*failure_);
  const std::string& tag = receive->terms().envelope.tag;
  Peer* first = nullptr;
  std::uint64_t first_arrival = next_number_;
  for (auto& [rank, peer] : peers_) {
    const BufferedMessage* message = peer.receive_queue.oldest_message(tag);
    if (message == nullptr || message->arrival > first_arrival) continue;
    first = &peer;
    first_arrival = message->arrival;
  }
  if (first != nullptr) {
    receive->note_sender(first->rank);
    return post_receive(lock, *first, std::move(receive));
  }
  if (const auto cause = why_nobody_sends(*receive)) throw Error(*cause);
  receives_from_any_.keep(std::move(receive));
}

// Returns nothing while some peer may still send to this receive from any peer.
std::optional<Error> PointToPoint::why_nobody_sends(const Request& receive) const {
  std::optional<Error> cause;
  for (const int rank : receive.terms().senders) {
    cause = peers_.at(rank).cannot_receive;
    if (!cause || cause->kind() != ErrorKind::kShutDown) break;
  }
  return cause;
}

// A message goes to the matching receive that was posted first, whether it names the peer or not.
std::unique_ptr<Request> PointToPoint::claim_receive(Peer& peer, const std::string& tag) {
  const Request* from_any = receives_from_any_.oldest_receive(tag);
  const Request* named = from_any == nullptr ? nullptr : peer.receive_queue.oldest_receive(tag);
  if (from_any == nullptr || (named != nullptr && named->posting < from_any->posting)) {
    return peer.receive_queue.claim_receive(tag);
  }
  std::unique_ptr<Request> receive = receives_from_any_.claim_receive(tag);
  receive->note_sender(peer.rank);
  return receive;
}

// A short message is written by the calling thread, which saves waking another.
void PointToPoint::post_send(Peer& peer, std::unique_ptr<Request> send) {
  if (peer.cannot_send) throw Error(*peer.cannot_send);
  const Envelope& envelope = send->terms().envelope;
  const bool is_next = peer.idle_pipe != nullptr && peer.sends.empty() && peer.credit > 0;
  if (is_next && !envelope.is_on_device &&
      peer.idle_pipe->try_write(encode_record(envelope), {send->terms().input, envelope.size})) {
    spend(peer.credit, envelope);
    return send->finish(nullptr);
  }
  peer.sends.push_back(std::move(send));
  peer.has_sends.notify_one();
}

void PointToPoint::inspect(const std::function<void(std::span<const Request* const>)>& look) {
  const Lock lock(mutex_);
  std::vector<const Request*> waiting;
  for (const auto& receive : receives_from_any_.receives()) waiting.push_back(receive.get());
  for (const auto& [rank, peer] : peers_) {
    for (const auto& receive : peer.receive_queue.receives()) waiting.push_back(receive.get());
    if (peer.held_back == nullptr) continue;
    waiting.push_back(peer.held_back);
    for (const auto& send : peer.sends) waiting.push_back(send.get());
  }
  look(waiting);
}

void PointToPoint::on_generation_end(const GenerationEnd& ending) {
  const Lock lock(mutex_);
  if (!ending.progress) return fail(ending.error);
  if (!first_to_leave_) first_to_leave_ = ending.departed_rank;
  changed_.notify_all();
}

void PointToPoint::stop() {
  Lock lock(mutex_);
  is_stopping_ = true;
  changed_.wait(lock, [this] { return promised_launches_ == 0; });
  fail(Error(ErrorKind::kShutDown, "Horovod has been shut down on this rank"));
  std::list<std::thread> threads = std::exchange(threads_, {});
  lock.unlock();
  for (std::thread& thread : threads) thread.join();
  lock.lock();
  // These go without the mutex, which a connector's thread may be waiting for. The pipes go first.
  const std::array connectors{std::move(shm_), std::move(tcp_)};
  const auto pipes = std::exchange(pipes_, {});
  lock.unlock();  // No thread uses the messages now, and freeing one may wait for a GPU.
  for (auto& [rank, peer] : peers_) peer.receive_queue.drop_messages();
}

// The first rank that sends or receives connects to the other, which then connects back.
PointToPoint::Peer& PointToPoint::peer_for(int rank) {
  const auto [entry, is_new] = peers_.try_emplace(rank);
  if (is_new) entry->second.rank = rank;
  if (!is_new || rank == everybody_.rank) return entry->second;
  entry->second.credit = options_.capacity;
  try {
    threads_.push_back(start_thread("hvd-send", [this, rank] { run_sender(rank); }));
  } catch (const std::exception& fault) {
    give_up(fault);
  }
  return entry->second;
}

// For example, when no more threads can be started. Fail the job, or the peer would wait for us.
void PointToPoint::give_up(const std::exception& fault) {
  const std::string cause =
      fmt::format("cannot serve another peer of send or recv: {}", fault.what());
  everybody_.session->report_failure(cause);
  fail(Error(ErrorKind::kJobFailed, "this rank " + cause));
}

bool PointToPoint::shares_host_with(int rank) const {
  const std::vector<int>& hosts = everybody_.session->welcome().host_of_rank;
  const std::vector<int>& members = everybody_.members;
  return rank != everybody_.rank && hosts[members[rank]] == hosts[members[everybody_.rank]];
}

std::unique_ptr<DeviceTransport> PointToPoint::device_transport_for(Pipe& pipe, int rank) {
  if (!options_.device_transport) return nullptr;
  return options_.device_transport(pipe, rank, [this] { return promise_launch(); });
}

Registration PointToPoint::promise_launch() {
  const Lock lock(mutex_);
  if (failure_ || is_stopping_) throw Error(ErrorKind::kShutDown, "this rank is leaving");
  ++promised_launches_;
  return {this, [this](void*) {
            const Lock kept(mutex_);
            --promised_launches_;
            changed_.notify_all();
          }};
}

void PointToPoint::admit(std::unique_ptr<Pipe> pipe) {
  const Lock lock(mutex_);
  if (failure_) return;
  try {
    Pipe& kept = *pipes_.emplace_back(std::move(pipe));
    threads_.push_back(start_thread("hvd-recv", [this, &kept] { run_receiver(kept); }));
  } catch (const std::exception& fault) {
    give_up(fault);
  }
}

void PointToPoint::run_receiver(Pipe& pipe) {
  int rank = 0;
  Peer* peer = nullptr;
  std::unique_ptr<Request> claimed;
  try {
    rank = WireReader(pipe.read_text()).integer(everybody_.size() - 1);
    {
      const Lock lock(mutex_);
      if (failure_) return;
      peer = &peer_for(rank);
      peer->has_connected = true;
      changed_.notify_all();
    }
    pipe.write("", {});
    const auto device = device_transport_for(pipe, rank);
    while (true) read_message(pipe, device.get(), *peer, claimed);
  } catch (const std::exception& fault) {
    if (peer == nullptr) return;
    Lock lock(mutex_);
    const Error cause = explain(lock, rank, fault);
    if (claimed) claimed->finish(&cause);
    cut_off(*peer, cause, true);
  }
}

void PointToPoint::read_message(Pipe& pipe, DeviceTransport* device, Peer& peer,
                                std::unique_ptr<Request>& claimed) {
  const std::string text = pipe.read_text();
  if (text == kAskForCredit) return grant_credit(pipe, peer);
  auto sent = decode_record<Envelope>(text);
  Lock lock(mutex_);
  const auto claim = [&] {
    claimed = claim_receive(peer, sent.tag);
    return claimed || failure_;
  };
  if (const auto patience = patience_for(sent); !claim() && patience.count() > 0) {
    peer.has_receives.wait_for(lock, patience, claim);
  }
  if (claimed) claimed->note_transfer();
  lock.unlock();
  std::optional<BufferedMessage> buffered;
  if (!sent.is_on_device || !device->receive(sent, claimed.get(), buffered)) {
    if (claimed && !claimed->terms().envelope.is_on_device && claimed->fits(sent)) {
      pipe.read({claimed->terms().output, sent.size});
    } else {
      pipe.read(buffered.emplace(std::move(sent)).on_host());
    }
  }
  lock.lock();
  const std::unique_ptr<Request> receive = std::exchange(claimed, nullptr);
  if (!buffered) return receive->finish(nullptr);
  if (!receive) return deliver(lock, peer, std::move(*buffered));
  open_and_finish(lock, std::move(*buffered), *receive);
}

// Even a credit of zero lets one message pass.
void PointToPoint::grant_credit(Pipe& pipe, Peer& peer) {
  const ReceiveQueue& queue = peer.receive_queue;
  const auto room = [&] {
    return options_.capacity - std::min(options_.capacity, queue.buffered_bytes());
  };
  Lock lock(mutex_);
  peer.has_receives.wait(lock, [&] {
    const auto may_match = [&](const auto& receive) {
      return std::ranges::count(receive->terms().senders, peer.rank) > 0;
    };
    return room() > 0 || !queue.receives().empty() || failure_ ||
           std::ranges::any_of(receives_from_any_.receives(), may_match);
  });
  const std::uint64_t credit = room();
  lock.unlock();
  pipe.write(encode_record(credit), {});
}

void PointToPoint::deliver(Lock& lock, Peer& peer, BufferedMessage message) {
  const std::unique_ptr<Request> receive = claim_receive(peer, message.envelope.tag);
  message.arrival = next_number_++;
  if (!receive) return peer.receive_queue.keep(std::move(message));
  open_and_finish(lock, std::move(message), *receive);
}

// Runs without the mutex, since copying or freeing a message may wait for a GPU, and heartbeats
// must not.
void PointToPoint::open_and_finish(Lock& lock, BufferedMessage message, Request& receive) {
  receive.note_transfer();
  lock.unlock();
  receive.deliver(BufferedMessage(std::move(message)));
  lock.lock();
  receive.finish(nullptr);
}

void PointToPoint::run_sender(int rank) {
  Lock lock(mutex_);
  // A peer may call as soon as one connector exists, and we need both to call back.
  changed_.wait(lock, [this] { return tcp_ != nullptr; });
  Peer& peer = peers_.at(rank);
  std::unique_ptr<Request> claimed;
  lock.unlock();
  try {
    Pipe& pipe = call(rank, peer);
    const auto device = device_transport_for(pipe, rank);
    while (true) {
      lock.lock();
      if (claimed) std::exchange(claimed, nullptr)->finish(nullptr);
      peer.idle_pipe = &pipe;
      peer.has_sends.wait(lock, [&] { return !peer.sends.empty() || peer.cannot_send; });
      peer.idle_pipe = nullptr;
      if (peer.cannot_send) return;
      claimed = std::move(peer.sends.front());
      peer.sends.pop_front();
      lock.unlock();
      write_message(pipe, device.get(), peer, *claimed);
    }
  } catch (const std::exception& fault) {
    lock.lock();
    peer.held_back = nullptr;
    const Error cause = explain(lock, rank, fault);
    if (claimed) claimed->finish(&cause);
    // What the peer has sent may still be on its way.
    cut_off(peer, cause, !peer.has_connected);
  }
}

std::unique_ptr<Pipe> PointToPoint::open_pipe(int rank) {
  const auto check = [this] {
    const Lock lock(mutex_);
    if (failure_) throw Error(*failure_);
  };
  if (shm_ && shares_host_with(rank)) {
    try {
      return shm_->open(rank, check);
    } catch (const Error& error) {
      check();
      everybody_.log.write(LogLevel::kDebug,
                           fmt::format("sends to {} use TCP and not shared memory: {}",
                                       everybody_.describe(rank), error.what()));
    }
  }
  return tcp_->open(rank, check);
}

Pipe& PointToPoint::call(int rank, Peer& peer) {
  std::unique_ptr<Pipe> opened = open_pipe(rank);
  Lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  Pipe& pipe = *pipes_.emplace_back(std::move(opened));
  lock.unlock();
  pipe.write(encode_record(everybody_.rank), {});
  // Once it has answered, it will read all that we send, even if we have left by then.
  pipe.read_text();
  lock.lock();
  while (!changed_.wait_for(lock, WaitLimit::kCheckPeriod,
                            [&] { return peer.has_connected || failure_; })) {
    if (pipe.has_ended()) throw Error(ErrorKind::kTransport, "it never called back");
  }
  return pipe;
}

void PointToPoint::write_message(Pipe& pipe, DeviceTransport* device, Peer& peer, Request& send) {
  const Envelope& envelope = send.terms().envelope;
  Lock lock(mutex_);
  if (peer.credit == 0) {
    peer.held_back = &send;
    lock.unlock();
    pipe.write(kAskForCredit, {});
    const auto credit = decode_record<std::uint64_t>(pipe.read_text());
    lock.lock();
    peer.held_back = nullptr;
    peer.credit = credit;
  }
  spend(peer.credit, envelope);
  send.note_transfer();
  lock.unlock();
  if (!envelope.is_on_device) {
    return pipe.write(encode_record(envelope), {send.terms().input, envelope.size});
  }
  pipe.write(encode_record(envelope), {});
  device->send(send);
}

Error PointToPoint::explain(Lock& lock, int rank, const std::exception& fault) {
  // Our own faults are running out of memory, and errors of the GPU.
  const auto* error = dynamic_cast<const Error*>(&fault);
  const bool is_our_own = error == nullptr || error->kind() == ErrorKind::kSystem;
  const auto has_root_cause = [this] { return failure_ || first_to_leave_; };
  const bool is_cut = !is_our_own && error->code() == ETIMEDOUT;
  // A peer that has connected ends its pipes when it leaves or fails. The server then tells us, but
  // an outage may hold that up.
  const bool expects_news = peers_.at(rank).has_connected && !is_cut;
  const auto patience =
      Session::kRootCauseWait + (expects_news ? everybody_.silence_limit : std::chrono::seconds());
  if (!is_our_own) changed_.wait_for(lock, patience, has_root_cause);
  if (failure_) return *failure_;
  if (first_to_leave_ && !is_our_own) {
    std::string text = fmt::format(
        "Horovod has been shut down: {} has left the job, and sends and receives nothing more",
        everybody_.describe(rank));
    if (is_cut) text += fmt::format(". Its last messages may be lost: this rank {}", fault.what());
    // In a ring or a pipeline, each departure causes the next, so name the first one too.
    if (first_to_leave_ != rank) {
      text += ". The first to leave was " + everybody_.describe(*first_to_leave_);
    }
    return {ErrorKind::kShutDown, text};
  }
  if (!is_our_own) everybody_.session->note_no_connection(rank);
  const std::string cause =
      fmt::format("cannot send to or receive from {}: {}", everybody_.describe(rank), fault.what());
  everybody_.session->report_failure(cause);
  return {ErrorKind::kJobFailed, "this rank " + cause};
}

void PointToPoint::cut_off(Peer& peer, const Error& cause, bool is_silent) {
  if (!peer.cannot_send) peer.cannot_send = cause;
  for (const auto& send : std::exchange(peer.sends, {})) send->finish(&cause);
  peer.has_sends.notify_one();
  if (!is_silent) return;
  if (!peer.cannot_receive) peer.cannot_receive = cause;
  for (const auto& receive : peer.receive_queue.take_receives()) receive->finish(&cause);
  peer.has_receives.notify_one();
  for (auto& receive : receives_from_any_.take_receives()) {
    const std::optional<Error> error = failure_ ? failure_ : why_nobody_sends(*receive);
    error ? receive->finish(&*error) : receives_from_any_.keep(std::move(receive));
  }
}

void PointToPoint::fail(const Error& cause) {
  if (failure_) return;
  failure_ = cause;
  for (auto& [rank, peer] : peers_) cut_off(peer, cause, true);
  for (const auto& pipe : pipes_) pipe->break_off();
  changed_.notify_all();
}

}  // namespace hvd
