#include "runtime/point_to_point/point_to_point.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "common/thread.h"
#include "common/wire.h"
#include "net/dial.h"
#include "runtime/point_to_point/gpu_transfer.h"

namespace hvd {

namespace {

std::string address_key(int rank) { return fmt::format("p2p/{}", rank); }

}  // namespace

PointToPoint::PointToPoint(Group everybody, GpuContext& gpu)
    : everybody_(std::move(everybody)), gpu_(&gpu) {
  if (everybody_.session != nullptr && everybody_.size() > 1) listen();
}

PointToPoint::~PointToPoint() { stop(); }

void PointToPoint::listen() {
  listener_.emplace("hvd-p2p-listen", Endpoint::resolve(everybody_.address, 0).front(),
                    everybody_.session->secret(), everybody_.log,
                    [this](Descriptor socket) { admit(std::move(socket)); });
  everybody_.session->put(address_key(everybody_.rank),
                          encode_record(HostAndPort{everybody_.address, listener_->port()}));
}

void PointToPoint::admit(Descriptor socket) {
  const Lock lock(mutex_);
  if (failure_) return;
  try {
    const BlockingStream& stream = adopt(std::move(socket));
    threads_.push_back(start_thread("hvd-recv", [this, &stream] { run_receiver(stream); }));
  } catch (const std::exception& fault) {
    give_up(fault);
  }
}

void PointToPoint::submit(Operation& operation) {
  const Description& description = operation.description;
  std::optional<BufferedMessage> to_self;
  if (description.kind == Collective::kSend && description.root == everybody_.rank) {
    to_self = BufferedMessage::copy_of(operation);
  }
  Lock lock(mutex_);
  if (failure_) refuse(operation, *failure_);
  log_.note_submitted(operation);
  Peer& peer = peer_for(description.root);
  if (description.kind == Collective::kReceive) {
    if (auto buffered = peer.receive_queue.claim_message(description)) {
      return open_and_finish(lock, std::move(*buffered), operation);
    }
    if (peer.cannot_receive) refuse(operation, *peer.cannot_receive);
    if (peer.receive_queue.is_full()) changed_.notify_all();
    peer.receive_queue.keep(operation);
  } else if (to_self) {
    deliver(lock, peer, std::move(*to_self));
    finish(operation);
  } else {
    if (peer.cannot_send) refuse(operation, *peer.cannot_send);
    peer.sends.push_back(&operation);
    peer.has_sends.notify_one();
  }
}

bool PointToPoint::wait(const Operation& operation, Deadline deadline) {
  Lock lock(mutex_);
  operation.is_awaited = true;
  const auto is_finished = [&] { return operation.is_finished; };
  if (!deadline.is_never()) return changed_.wait_until(lock, deadline.time(), is_finished);
  changed_.wait(lock, is_finished);
  return true;
}

bool PointToPoint::poll(const Operation& operation) {
  const Lock lock(mutex_);
  return operation.is_finished;
}

// Lists only receives, since a send waits for no other rank.
QueueActivity PointToPoint::activity() {
  const Lock lock(mutex_);
  std::vector<const Operation*> pending;
  for (const auto& [rank, peer] : peers_) {
    pending.insert(pending.end(), peer.receive_queue.receives().begin(),
                   peer.receive_queue.receives().end());
  }
  QueueActivity activity = log_.activity(pending);
  activity.is_pairwise = true;
  return activity;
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
  listener_.reset();
  for (std::thread& thread : threads) thread.join();
  lock.lock();
  links_.clear();
  streams_.clear();
  lock.unlock();  // No thread uses the messages now, and freeing one may wait for a GPU.
  for (auto& [rank, peer] : peers_) peer.receive_queue.drop_messages();
}

// The first rank that sends or receives connects to the other, which then connects back.
PointToPoint::Peer& PointToPoint::peer_for(int rank) {
  const auto [entry, is_new] = peers_.try_emplace(rank);
  if (!is_new || rank == everybody_.rank) return entry->second;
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

const BlockingStream& PointToPoint::adopt(Descriptor socket) {
  return streams_.emplace_back(std::move(socket));
}

void PointToPoint::watch_link(const BlockingStream& stream, int rank) {
  links_.push_back(everybody_.session->health().watch_link(stream.socket(), rank));
}

void PointToPoint::run_receiver(const BlockingStream& stream) {
  int rank = 0;
  Peer* peer = nullptr;
  Operation* claimed = nullptr;
  try {
    rank = WireReader(stream.read_text()).integer(everybody_.size() - 1);
    {
      const Lock lock(mutex_);
      if (failure_) return;
      peer = &peer_for(rank);
      peer->has_connected = true;
      watch_link(stream, rank);
      changed_.notify_all();
    }
    stream.write("");
    GpuTransfer gpu_transfer(*gpu_, stream, rank, [this] { return promise_launch(); });
    while (true) read_message(stream, gpu_transfer, *peer, claimed);
  } catch (const std::exception& fault) {
    if (peer == nullptr) return;
    Lock lock(mutex_);
    const Error cause = explain(lock, rank, fault);
    if (claimed != nullptr) finish(*claimed, &cause);
    cut_off(*peer, cause, true);
  }
}

void PointToPoint::read_message(const BlockingStream& stream, GpuTransfer& gpu_transfer, Peer& peer,
                                Operation*& claimed) {
  Description sent = decode_description(stream.read_text());
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return !peer.receive_queue.is_full() || failure_; });
  claimed = peer.receive_queue.claim_receive(sent);
  lock.unlock();
  std::optional<BufferedMessage> buffered;
  if (!sent.is_on_gpu || !gpu_transfer.receive(sent, claimed, buffered)) {
    if (claimed != nullptr && !claimed->gpu && fits(sent, *claimed)) {
      stream.read({claimed->buffers.front().output, claimed->buffers.front().bytes});
    } else {
      buffered.emplace(std::move(sent));
      stream.read({buffered->bytes.get(), buffered->size});
    }
  }
  lock.lock();
  if (!buffered) return finish(*std::exchange(claimed, nullptr));
  if (claimed == nullptr) return deliver(lock, peer, std::move(*buffered));
  open_and_finish(lock, std::move(*buffered), *std::exchange(claimed, nullptr));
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

void PointToPoint::deliver(Lock& lock, Peer& peer, BufferedMessage buffered) {
  Operation* receive = peer.receive_queue.claim_receive(buffered.description);
  if (receive == nullptr) return peer.receive_queue.keep(std::move(buffered));
  open_and_finish(lock, std::move(buffered), *receive);
}

// Runs without the mutex, since copying or freeing a message may wait for a GPU, and heartbeats
// must not.
void PointToPoint::open_and_finish(Lock& lock, BufferedMessage buffered, Operation& receive) {
  lock.unlock();
  deliver_message(BufferedMessage(std::move(buffered)), receive);
  lock.lock();
  finish(receive);
}

void PointToPoint::run_sender(int rank) {
  Lock lock(mutex_);
  Peer& peer = peers_.at(rank);
  Operation* claimed = nullptr;
  lock.unlock();
  try {
    const BlockingStream& stream = call(rank, peer);
    GpuTransfer gpu_transfer(*gpu_, stream, rank, [this] { return promise_launch(); });
    while (true) {
      lock.lock();
      if (claimed != nullptr) finish(*std::exchange(claimed, nullptr));
      peer.has_sends.wait(lock, [&] { return !peer.sends.empty() || peer.cannot_send; });
      if (peer.cannot_send) return;
      claimed = peer.sends.front();
      peer.sends.pop_front();
      lock.unlock();
      const Buffers& buffers = claimed->buffers.front();
      if (claimed->gpu) {
        gpu_transfer.send(*claimed);
      } else {
        stream.write(encode(claimed->description), {buffers.input, buffers.bytes});
      }
    }
  } catch (const std::exception& fault) {
    lock.lock();
    const Error cause = explain(lock, rank, fault);
    if (claimed != nullptr) finish(*claimed, &cause);
    // What the peer has sent may still be on its way.
    cut_off(peer, cause, !peer.has_connected);
  }
}

const BlockingStream& PointToPoint::call(int rank, Peer& peer) {
  const auto check = [this] {
    const Lock lock(mutex_);
    if (failure_) throw Error(*failure_);
  };
  Session& session = *everybody_.session;
  const auto address = decode_record<HostAndPort>(session.get(address_key(rank), check));
  Descriptor socket;
  try {
    socket = dial(Endpoint::resolve(address.host, address.port).front(), session.secret(),
                  {Deadline::after(everybody_.silence_limit), check});
  } catch (const Error& error) {
    // A refused connection may mean that the peer is gone.
    throw Error(ErrorKind::kTransport, error.what());
  }
  Lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  const BlockingStream& stream = adopt(std::move(socket));
  watch_link(stream, rank);
  lock.unlock();
  stream.write(encode_record(everybody_.rank));
  // Once it has answered, it will read all that we send, even if we have left by then.
  stream.read_text();
  lock.lock();
  while (!changed_.wait_for(lock, WaitLimit::kCheckPeriod,
                            [&] { return peer.has_connected || failure_; })) {
    if (stream.has_ended()) throw Error(ErrorKind::kTransport, "it never called back");
  }
  return stream;
}

Error PointToPoint::explain(Lock& lock, int rank, const std::exception& fault) {
  // Our own faults are running out of memory, and errors of the GPU.
  const auto* error = dynamic_cast<const Error*>(&fault);
  const bool is_our_own = error == nullptr || error->kind() == ErrorKind::kSystem;
  const auto has_root_cause = [this] { return failure_ || first_to_leave_; };
  if (!is_our_own) changed_.wait_for(lock, Session::kRootCauseWait, has_root_cause);
  if (failure_) return *failure_;
  if (first_to_leave_ && !is_our_own) {
    std::string text = fmt::format(
        "Horovod has been shut down: {} has left the job, and sends and receives nothing more",
        everybody_.describe(rank));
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
  for (Operation* send : std::exchange(peer.sends, {})) finish(*send, &cause);
  peer.has_sends.notify_one();
  if (!is_silent) return;
  if (!peer.cannot_receive) peer.cannot_receive = cause;
  for (Operation* receive : peer.receive_queue.take_receives()) finish(*receive, &cause);
}

void PointToPoint::fail(const Error& cause) {
  if (failure_) return;
  failure_ = cause;
  for (auto& [rank, peer] : peers_) cut_off(peer, cause, true);
  for (const BlockingStream& stream : streams_) stream.break_off();
  changed_.notify_all();
}

void PointToPoint::refuse(const Operation& operation, const Error& cause) {
  report_interruption(operation);
  throw cause;
}

void PointToPoint::report_interruption(const Operation& operation) {
  if (everybody_.session == nullptr || is_stopping_) return;
  everybody_.session->report_interruption(describe(operation));
}

void PointToPoint::finish(Operation& operation, const Error* error) {
  if (error != nullptr) {
    report_interruption(operation);
    operation.error = *error;
  } else {
    log_.note_finished(operation);
  }
  operation.mark_finished();
  changed_.notify_all();
}

}  // namespace hvd
