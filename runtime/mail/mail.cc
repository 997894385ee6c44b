#include "runtime/mail/mail.h"

#include <fmt/core.h>
#include <sys/socket.h>

#include <algorithm>
#include <asio/io_context.hpp>
#include <utility>

#include "common/record.h"
#include "common/thread.h"
#include "rendezvous/dial.h"
#include "runtime/mail/gpu_courier.h"

namespace hvd {

struct MailAddress {
  std::string host;
  std::uint16_t port = 0;
};
static auto fields_of(MailAddress& it) { return std::tie(it.host, it.port); }

namespace {

std::string address_key(int rank) { return fmt::format("mail/{}", rank); }

}  // namespace

Mail::Mail(Group everybody, GpuContext& gpu) : everybody_(std::move(everybody)), gpu_(&gpu) {
  if (everybody_.session != nullptr && everybody_.size() > 1) listen();
}

Mail::~Mail() { stop(); }

void Mail::listen() {
  listener_ = Endpoint::resolve(everybody_.address, 0).front().listen();
  loop_ = std::make_unique<asio::io_context>(1);
  gate_.emplace(*loop_, listener_.duplicate(), everybody_.session->secret(), everybody_.log,
                [this](Descriptor socket) { admit(std::move(socket)); });
  everybody_.session->put(
      address_key(everybody_.rank),
      encode_record(MailAddress{everybody_.address, Endpoint::of(listener_).port()}));
  const Lock lock(mutex_);
  threads_.push_back(start_thread("hvd-mail", [this] { loop_->run(); }));
}

void Mail::admit(Descriptor socket) {
  const Lock lock(mutex_);
  if (failure_) return;
  try {
    const Stream& stream = adopt(std::move(socket));
    threads_.push_back(start_thread("hvd-recv", [this, &stream] { serve_caller(stream); }));
  } catch (const std::exception& fault) {
    give_up(fault);
  }
}

void Mail::submit(Operation& operation) {
  const Description& description = operation.description;
  std::optional<Letter> to_self;
  if (description.kind == Collective::kSend && description.root == everybody_.rank) {
    to_self = Letter::copy_of(operation);
  }
  Lock lock(mutex_);
  if (failure_) refuse(operation, *failure_);
  log_.note_submitted(operation);
  Peer& peer = meet(description.root);
  if (description.kind == Collective::kReceive) {
    if (auto letter = peer.mailbox.claim_letter(description)) {
      return open_and_finish(lock, std::move(*letter), operation);
    }
    if (peer.cannot_receive) refuse(operation, *peer.cannot_receive);
    if (peer.mailbox.is_full()) changed_.notify_all();
    peer.mailbox.keep(operation);
  } else if (to_self) {
    deliver(lock, peer, std::move(*to_self));
    finish(operation);
  } else {
    if (peer.cannot_send) refuse(operation, *peer.cannot_send);
    peer.sends.push_back(&operation);
    peer.has_sends.notify_one();
  }
}

bool Mail::wait(const Operation& operation, Deadline deadline) {
  Lock lock(mutex_);
  operation.is_awaited = true;
  const auto is_finished = [&] { return operation.is_finished; };
  if (!deadline.is_never()) return changed_.wait_until(lock, deadline.time(), is_finished);
  changed_.wait(lock, is_finished);
  return true;
}

bool Mail::poll(const Operation& operation) {
  const Lock lock(mutex_);
  return operation.is_finished;
}

// Lists only receives, since a send waits for no other rank.
QueueActivity Mail::survey() {
  const Lock lock(mutex_);
  std::vector<const Operation*> pending;
  for (const auto& [rank, peer] : peers_) {
    pending.insert(pending.end(), peer.mailbox.receives().begin(), peer.mailbox.receives().end());
  }
  QueueActivity activity = log_.survey(pending);
  activity.is_pairwise = true;
  return activity;
}

void Mail::heed(const Ending& ending) {
  const Lock lock(mutex_);
  if (!ending.progress) return fail(ending.error);
  if (!first_to_leave_) first_to_leave_ = ending.departed_rank;
  changed_.notify_all();
}

void Mail::stop() {
  Lock lock(mutex_);
  is_stopping_ = true;
  changed_.wait(lock, [this] { return promised_launches_ == 0; });
  fail(Error(ErrorKind::kShutDown, "Horovod has been shut down on this rank"));
  std::list<std::thread> threads = std::exchange(threads_, {});
  lock.unlock();
  if (loop_) loop_->stop();
  for (std::thread& thread : threads) thread.join();
  // Closing it is not enough while a forked child lives.
  if (listener_) ::shutdown(listener_.get(), SHUT_RDWR);
  gate_.reset();
  listener_.close();
  lock.lock();
  links_.clear();
  streams_.clear();
  lock.unlock();  // No thread uses the messages now, and freeing one may wait for a GPU.
  for (auto& [rank, peer] : peers_) peer.mailbox.drop_letters();
}

// The first rank that sends or receives connects to the other, which then connects back.
Mail::Peer& Mail::meet(int rank) {
  const auto [entry, is_new] = peers_.try_emplace(rank);
  if (!is_new || rank == everybody_.rank) return entry->second;
  try {
    threads_.push_back(start_thread("hvd-send", [this, rank] { serve_callee(rank); }));
  } catch (const std::exception& fault) {
    give_up(fault);
  }
  return entry->second;
}

// For example, when no more threads can be started. Fail the job, or the peer would wait for us.
void Mail::give_up(const std::exception& fault) {
  const std::string cause =
      fmt::format("cannot serve another peer of send or recv: {}", fault.what());
  everybody_.session->report_failure(cause);
  fail(Error(ErrorKind::kJobFailed, "this rank " + cause));
}

const Stream& Mail::adopt(Descriptor socket) { return streams_.emplace_back(std::move(socket)); }

void Mail::watch_link(const Stream& stream, int rank) {
  links_.push_back(everybody_.session->vitals().watch_link(stream.socket(), rank));
}

void Mail::serve_caller(const Stream& stream) {
  int rank = 0;
  Peer* peer = nullptr;
  Operation* claimed = nullptr;
  try {
    rank = WireReader(stream.read_text()).integer(everybody_.size() - 1);
    {
      const Lock lock(mutex_);
      if (failure_) return;
      peer = &meet(rank);
      peer->has_called = true;
      watch_link(stream, rank);
      changed_.notify_all();
    }
    stream.write("");
    GpuCourier courier(*gpu_, stream, rank, [this] { return promise_launch(); });
    while (true) read_message(stream, courier, *peer, claimed);
  } catch (const std::exception& fault) {
    if (peer == nullptr) return;
    Lock lock(mutex_);
    const Error cause = explain(lock, rank, fault);
    if (claimed != nullptr) finish(*claimed, &cause);
    cut_off(*peer, cause, true);
  }
}

void Mail::read_message(const Stream& stream, GpuCourier& courier, Peer& peer,
                        Operation*& claimed) {
  Description sent = decode_description(stream.read_text());
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return !peer.mailbox.is_full() || failure_; });
  claimed = peer.mailbox.claim_receive(sent);
  lock.unlock();
  std::optional<Letter> letter;
  if (!sent.is_on_gpu || !courier.receive(sent, claimed, letter)) {
    if (claimed != nullptr && !claimed->gpu && fits(sent, *claimed)) {
      stream.read({claimed->buffers.front().output, claimed->buffers.front().bytes});
    } else {
      letter.emplace(std::move(sent));
      stream.read({letter->bytes.get(), letter->size});
    }
  }
  lock.lock();
  if (!letter) return finish(*std::exchange(claimed, nullptr));
  if (claimed == nullptr) return deliver(lock, peer, std::move(*letter));
  open_and_finish(lock, std::move(*letter), *std::exchange(claimed, nullptr));
}

Registration Mail::promise_launch() {
  const Lock lock(mutex_);
  if (failure_ || is_stopping_) throw Error(ErrorKind::kShutDown, "this rank is leaving");
  ++promised_launches_;
  return {this, [this](void*) {
            const Lock kept(mutex_);
            --promised_launches_;
            changed_.notify_all();
          }};
}

void Mail::deliver(Lock& lock, Peer& peer, Letter letter) {
  Operation* receive = peer.mailbox.claim_receive(letter.description);
  if (receive == nullptr) return peer.mailbox.keep(std::move(letter));
  open_and_finish(lock, std::move(letter), *receive);
}

// Runs without the mutex, since copying or freeing a message may wait for a GPU, and heartbeats
// must not.
void Mail::open_and_finish(Lock& lock, Letter letter, Operation& receive) {
  lock.unlock();
  open_letter(Letter(std::move(letter)), receive);
  lock.lock();
  finish(receive);
}

void Mail::serve_callee(int rank) {
  Lock lock(mutex_);
  Peer& peer = peers_.at(rank);
  Operation* claimed = nullptr;
  lock.unlock();
  try {
    const Stream& stream = call(rank, peer);
    GpuCourier courier(*gpu_, stream, rank, [this] { return promise_launch(); });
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
        courier.send(*claimed);
      } else {
        stream.write(encode(claimed->description), {buffers.input, buffers.bytes});
      }
    }
  } catch (const std::exception& fault) {
    lock.lock();
    const Error cause = explain(lock, rank, fault);
    if (claimed != nullptr) finish(*claimed, &cause);
    // What the peer has sent may still be on its way.
    cut_off(peer, cause, !peer.has_called);
  }
}

const Stream& Mail::call(int rank, Peer& peer) {
  const auto check = [this] {
    const Lock lock(mutex_);
    if (failure_) throw Error(*failure_);
  };
  Session& session = *everybody_.session;
  const auto address = decode_record<MailAddress>(session.get(address_key(rank), check));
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
  const Stream& stream = adopt(std::move(socket));
  watch_link(stream, rank);
  lock.unlock();
  stream.write(encode_record(everybody_.rank));
  // Once it has answered, it will read all that we send, even if we have left by then.
  stream.read_text();
  lock.lock();
  while (!changed_.wait_for(lock, Patience::kCheckPeriod,
                            [&] { return peer.has_called || failure_; })) {
    if (stream.has_ended()) throw Error(ErrorKind::kTransport, "it never called back");
  }
  return stream;
}

Error Mail::explain(Lock& lock, int rank, const std::exception& fault) {
  // Our own faults are running out of memory, and errors of the GPU.
  const auto* error = dynamic_cast<const Error*>(&fault);
  const bool is_our_own = error == nullptr || error->kind() == ErrorKind::kSystem;
  const auto has_verdict = [this] { return failure_ || first_to_leave_; };
  if (!is_our_own) changed_.wait_for(lock, Session::kVerdictLimit, has_verdict);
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

void Mail::cut_off(Peer& peer, const Error& cause, bool is_silent) {
  if (!peer.cannot_send) peer.cannot_send = cause;
  for (Operation* send : std::exchange(peer.sends, {})) finish(*send, &cause);
  peer.has_sends.notify_one();
  if (!is_silent) return;
  if (!peer.cannot_receive) peer.cannot_receive = cause;
  for (Operation* receive : peer.mailbox.take_receives()) finish(*receive, &cause);
}

void Mail::fail(const Error& cause) {
  if (failure_) return;
  failure_ = cause;
  for (auto& [rank, peer] : peers_) cut_off(peer, cause, true);
  for (const Stream& stream : streams_) stream.break_off();
  changed_.notify_all();
}

void Mail::refuse(const Operation& operation, const Error& cause) {
  report_interruption(operation);
  throw cause;
}

void Mail::report_interruption(const Operation& operation) {
  if (everybody_.session == nullptr || is_stopping_) return;
  everybody_.session->report_interruption(describe(operation));
}

void Mail::finish(Operation& operation, const Error* error) {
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
