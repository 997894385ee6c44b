// Point-to-point operations: send and recv between two ranks, without negotiation.
//
// A send never waits for its receive, so a ring of blocking calls cannot deadlock. Two ranks that
// communicate have a TCP connection in each direction, with a thread at either end. When the peer's
// connection closes, a receive knows that nothing more can come.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "backends/group.h"
#include "rendezvous/gate.h"
#include "runtime/mail/mailbox.h"
#include "runtime/mail/stream.h"
#include "runtime/operation_log.h"
#include "runtime/operation_queue.h"

namespace hvd {

class GpuContext;
class GpuCourier;

class Mail final : public OperationQueue {
 public:
  // Without a session, the only peer is this rank itself.
  Mail(Group everybody, GpuContext& gpu);
  ~Mail() override;

  void submit(Operation& operation) override;
  bool wait(const Operation& operation, Deadline deadline) override;
  bool poll(const Operation& operation) override;
  QueueActivity survey();

  void heed(const Ending& ending);
  // Fails what has not finished. Sends that have finished still arrive.
  void stop();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // The thread that takes an operation off these lists must finish it.
  struct Peer {
    std::deque<Operation*> sends;
    std::condition_variable has_sends;
    Mailbox mailbox;
    bool has_called = false;  // Whether the peer has ever connected to us.
    std::optional<Error> cannot_send;
    std::optional<Error> cannot_receive;
  };

  void listen();
  void admit(Descriptor socket);
  Peer& meet(int rank);
  void give_up(const std::exception& fault);
  const Stream& adopt(Descriptor socket);
  void watch_link(const Stream& stream, int rank);
  void serve_caller(const Stream& stream);
  void read_message(const Stream& stream, GpuCourier& courier, Peer& peer, Operation*& claimed);
  void serve_callee(int rank);
  const Stream& call(int rank, Peer& peer);
  Registration promise_launch();
  void deliver(Lock& lock, Peer& peer, Letter letter);
  void open_and_finish(Lock& lock, Letter letter, Operation& receive);
  Error explain(Lock& lock, int rank, const std::exception& fault);
  void cut_off(Peer& peer, const Error& cause, bool is_silent);
  void fail(const Error& cause);
  [[noreturn]] void refuse(const Operation& operation, const Error& cause);
  void report_interruption(const Operation& operation);
  void finish(Operation& operation, const Error* error = nullptr);

  Group everybody_;
  GpuContext* gpu_;
  std::unique_ptr<asio::io_context> loop_;
  Descriptor listener_;
  std::optional<Gate> gate_;

  std::mutex mutex_;  // Guards the members below, and the operations' is_finished.
  std::condition_variable changed_;
  std::map<int, Peer> peers_;
  std::list<Stream> streams_;
  std::list<std::thread> threads_;  // No stream or thread is added after a failure.
  std::vector<Registration> links_;
  OperationLog log_;
  std::optional<Error> failure_;
  int promised_launches_ = 0;
  bool is_stopping_ = false;
  std::optional<int> first_to_leave_;
};

}  // namespace hvd
