// Sends and receives bytes between two ranks, without negotiation.
//
// Two ranks that communicate have a pipe for each direction, with a thread at either end. It is in
// shared memory if they can share any, and otherwise on TCP. When the peer's pipe ends, a receive
// knows that nothing more can come.
//
// A send does not wait for its receive, so a ring of blocking calls cannot deadlock. To bound the
// receiver's buffer, the sender has a credit of bytes. When that is spent it asks for more, and is
// held back until the receiver has room, or has a receive that a later message may match.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>

#include "backends/interface/group.h"
#include "backends/interface/pipe.h"
#include "backends/point_to_point/receive_queue.h"

namespace hvd {

// Any thread may call it.
class PointToPoint {
 public:
  // All ranks must have the same.
  struct Options {
    bool allow_shared_memory = true;
    // With this many bytes buffered from one peer, that peer's sends are held back.
    std::size_t capacity = std::size_t{1} << 30;
    DeviceTransport::Factory device_transport;  // Only needed for messages on a device.
  };

  // Without a session, the only peer is this rank itself.
  PointToPoint(Group everybody, Options options);
  PointToPoint(const PointToPoint&) = delete;
  PointToPoint& operator=(const PointToPoint&) = delete;
  ~PointToPoint();

  // Waits for no other rank. If it throws, the request is not finished; otherwise it will be.
  void submit(std::unique_ptr<Request> request);

  // Shows the requests that wait for a peer's program: the receives without a message, and the
  // sends that are held back. None of them finishes during the call.
  void inspect(const std::function<void(std::span<const Request* const>)>& look);

  void on_generation_end(const GenerationEnd& ending);
  // Fails what has not finished. Sends that have finished still arrive.
  void stop();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // The thread that takes a request off these lists must finish it.
  struct Peer {
    int rank = 0;
    Requests sends;
    std::condition_variable has_sends;
    Pipe* idle_pipe = nullptr;  // While its thread waits for sends, others may write to it.
    std::size_t credit = 0;
    const Request* held_back = nullptr;
    std::optional<Error> cannot_send;

    ReceiveQueue receive_queue;
    std::condition_variable has_receives;
    bool has_connected = false;  // Whether the peer has ever connected to us.
    std::optional<Error> cannot_receive;
  };

  static void post_receive(Lock& lock, Peer& peer, std::unique_ptr<Request> receive);
  void post_receive_from_any(Lock& lock, std::unique_ptr<Request> receive);
  std::optional<Error> why_nobody_sends(const Request& receive) const;
  std::unique_ptr<Request> claim_receive(Peer& peer, const std::string& tag);
  static void post_send(Peer& peer, std::unique_ptr<Request> send);
  Peer& peer_for(int rank);
  void give_up(const std::exception& fault);
  bool shares_host_with(int rank) const;
  std::unique_ptr<DeviceTransport> device_transport_for(Pipe& pipe, int rank);
  Registration promise_launch();

  void admit(std::unique_ptr<Pipe> pipe);
  void run_receiver(Pipe& pipe);
  void read_message(Pipe& pipe, DeviceTransport* device, Peer& peer,
                    std::unique_ptr<Request>& claimed);
  void grant_credit(Pipe& pipe, Peer& peer);
  void deliver(Lock& lock, Peer& peer, BufferedMessage message);
  static void open_and_finish(Lock& lock, BufferedMessage message, Request& receive);

  void run_sender(int rank);
  std::unique_ptr<Pipe> open_pipe(int rank);
  Pipe& call(int rank, Peer& peer);
  void write_message(Pipe& pipe, DeviceTransport* device, Peer& peer, Request& send);

  Error explain(Lock& lock, int rank, const std::exception& fault);
  void cut_off(Peer& peer, const Error& cause, bool is_silent);
  void fail(const Error& cause);

  Group everybody_;
  Options options_;

  std::mutex mutex_;  // Guards the members below.
  std::condition_variable changed_;
  // These are constant while any of the threads runs. Either may be null.
  std::unique_ptr<PipeConnector> shm_;
  std::unique_ptr<PipeConnector> tcp_;
  std::map<int, Peer> peers_;
  ReceiveQueue receives_from_any_;  // It holds no messages.
  std::uint64_t next_number_ = 0;   // For postings and arrivals.
  std::list<std::unique_ptr<Pipe>> pipes_;
  std::list<std::thread> threads_;  // No pipe or thread is added after a failure.
  std::optional<Error> failure_;
  int promised_launches_ = 0;
  bool is_stopping_ = false;
  std::optional<int> first_to_leave_;
};

}  // namespace hvd
