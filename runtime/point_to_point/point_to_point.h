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

#include "backends/interface/group.h"
#include "net/blocking_io.h"
#include "net/listener.h"
#include "runtime/engine/operation_queue.h"
#include "runtime/point_to_point/receive_queue.h"

namespace hvd {

class GpuContext;
class GpuTransfer;

class PointToPoint final : public OperationQueue {
 public:
  // Without a session, the only peer is this rank itself.
  PointToPoint(Group everybody, GpuContext& gpu);
  ~PointToPoint() override;

  void submit(Operation& operation) override;
  bool wait(const Operation& operation, Deadline deadline) override;
  bool poll(const Operation& operation) override;
  QueueActivity activity();

  void on_generation_end(const GenerationEnd& ending);
  // Fails what has not finished. Sends that have finished still arrive.
  void stop();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // The thread that takes an operation off these lists must finish it.
  struct Peer {
    std::deque<Operation*> sends;
    std::condition_variable has_sends;
    ReceiveQueue receive_queue;
    bool has_connected = false;  // Whether the peer has ever connected to us.
    std::optional<Error> cannot_send;
    std::optional<Error> cannot_receive;
  };

  void listen();
  void admit(Descriptor socket);
  Peer& peer_for(int rank);
  void give_up(const std::exception& fault);
  const BlockingStream& adopt(Descriptor socket);
  void watch_link(const BlockingStream& stream, int rank);
  void run_receiver(const BlockingStream& stream);
  void read_message(const BlockingStream& stream, GpuTransfer& gpu_transfer, Peer& peer,
                    Operation*& claimed);
  void run_sender(int rank);
  const BlockingStream& call(int rank, Peer& peer);
  Registration promise_launch();
  void deliver(Lock& lock, Peer& peer, BufferedMessage buffered);
  void open_and_finish(Lock& lock, BufferedMessage buffered, Operation& receive);
  Error explain(Lock& lock, int rank, const std::exception& fault);
  void cut_off(Peer& peer, const Error& cause, bool is_silent);
  void fail(const Error& cause);
  [[noreturn]] void refuse(const Operation& operation, const Error& cause);
  void report_interruption(const Operation& operation);
  void finish(Operation& operation, const Error* error = nullptr);

  Group everybody_;
  GpuContext* gpu_;

  std::mutex mutex_;  // Guards the members below, and the operations' is_finished.
  std::condition_variable changed_;
  std::map<int, Peer> peers_;
  std::list<BlockingStream> streams_;
  std::list<std::thread> threads_;  // No stream or thread is added after a failure.
  std::vector<Registration> links_;
  OperationLog log_;
  std::optional<Error> failure_;
  int promised_launches_ = 0;
  bool is_stopping_ = false;
  std::optional<int> first_to_leave_;

  std::optional<BackgroundListener> listener_;  // Only the constructor and stop() use it.
};

}  // namespace hvd
