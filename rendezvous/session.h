// A rank's connection to the rendezvous server, for one generation.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>

#include "common/deadline.h"
#include "common/error.h"
#include "net/address_choice.h"
#include "net/resumable_channel.h"
#include "net/secret.h"
#include "rendezvous/health/heartbeat.h"
#include "rendezvous/health/ping.h"
#include "rendezvous/messages.h"
#include "rendezvous/timeline/clock_offset.h"

namespace hvd {

struct RendezvousAddress {
  std::string host;  // Or a comma-separated list. The first host to answer is used.
  std::uint16_t port = 0;
  Secret secret{""};
  // If so, the server times out like a rank. A launcher may be stopped, as long as its host is up.
  bool is_in_rank_zero = false;
};

// Why a generation has ended.
struct GenerationEnd {
  Error error;
  // Set if a rank left cleanly. It encodes the rounds that the rank finished, which the others may
  // still complete.
  std::optional<std::string> progress;
  int departed_rank = 0;  // Valid if `progress` is set.
  // The server was lost after a clean departure. Rounds that the departed rank finished may
  // complete.
  bool follows_departure = false;
};

// A background thread owns the connection. Any thread may call the methods, until leave().
class Session final : public KeyValueStore {
 public:
  // A broken connection is usually a symptom. The server learns the root cause within this time.
  static constexpr std::chrono::seconds kRootCauseWait{2};

  using Watcher = std::function<void(const GenerationEnd&)>;
  using Watch = Registration;
  // Must not block. It may pass the stacks to `answer` from any thread, at any later time.
  using StackSource = std::function<void(std::function<void(std::string text)> answer)>;

  // Blocks until every rank has joined. `wait_limit` applies only to reaching the server. Late
  // ranks are waited for until `start_limit`, or without limit if there is none.
  Session(RendezvousAddress address, const Join& join, const WaitLimit& wait_limit,
          std::optional<std::chrono::seconds> start_limit = std::nullopt,
          StackSource stack_source = nullptr);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  // Unless leave() was called, tells the other ranks that this one gave up.
  ~Session() override;

  const Welcome& welcome() const { return welcome_; }
  const Secret& secret() const { return address_.secret; }
  // This host's address on the connection to the server.
  const std::string& local_address() const { return local_address_; }
  std::string describe(int rank) const;

  void put(std::string key, std::string value) override;
  std::string get(const std::string& key, const std::function<void()>& check) override;
  std::string vote(const std::string& key, int quorum, std::string objection,
                   const std::function<void()>& check) override;

  // Returns the address at which other hosts best reach this one. Every rank calls it once, and the
  // first rank of each host searches. If a host is unreachable, every rank throws the same Error.
  Interface choose_address(const AddressSearch& search);

  // Calls the watcher for each clean departure and for the first failure, including earlier ones.
  // The watcher must be quick, and must not call watch().
  Watch watch(Watcher watcher);

  // Blocks until the watchers have been called for every message that has reached this host so far.
  void catch_up();

  // `cause` continues the sentence "rank 2 on node1 ...".
  void report_failure(std::string cause);
  // Also waits a moment for the job's root cause, which may be an earlier one, and returns it.
  std::optional<Error> fail_job(std::string cause);
  // Later failure reports include this peer, so that an elastic job knows which hosts to suspect.
  void note_no_connection(int peer);
  // Handles an error during set-up. If it may be the result of another rank's failure, waits for
  // that root cause and returns it. Otherwise reports the error to the other ranks, and returns it.
  Error await_root_cause(const Error& fault);
  // Only the first of each of these reports is sent, so repeating one is cheap.
  void report_interruption(std::string operation);
  void report_state(bool has_committed);

  bool has_launcher() const { return !address_.is_in_rank_zero; }
  void warn(const Warning& warning) { send(warning); }

  // Asks the server which members of a process set have not started its operation with this key.
  // That takes up to two seconds. Returns none if the server does not answer.
  std::vector<int> find_missing(int process_set, std::uint64_t key);

  void declare_set(int id, std::vector<int> ranks);
  void forget_set(const ForgetSet& set) { send(set); }
  HealthMonitor& health() { return health_; }
  // The server turns it on and off, and gets its events with each heartbeat.
  TimelineBuffer& timeline() { return timeline_; }
  // Blocks until the server has carried out the request, or is lost.
  void control_timeline(const TimelineRequest& request);
  // All host changes that the launcher has announced since this generation formed.
  HostsChanged hosts_changed();

  // Tells the others that this rank is leaving, but stays connected to hear and report failures.
  void announce_departure(std::string progress);
  // Sends a Leave and waits for the answer, so that the other ranks learn of it before they see our
  // connections to them close.
  void leave(std::string progress);

 private:
  void connect(const WaitLimit& wait_limit);
  void send(const RankMessage& message);
  void receive(ServerMessage message);
  void after_arrived_messages(std::function<void()> action);
  void answer_ping();
  void answer_with_stacks();
  void set_recording(const SetRecording& order);
  void read_clock(int count);
  void note_clock(const ClockReading& reading);
  void send_events(std::uint64_t serial = 0);
  void send_now(const RankMessage& message);
  void on_silence();
  void on_connection_end(const std::string& reason);
  void lose_server(const std::string& cause);
  void end(GenerationEnd ending);
  void abandon();
  std::string await_value(const std::string& key, const std::function<void()>& check);
  void await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& condition,
             const std::function<void()>& check);

  RendezvousAddress address_;
  std::string local_address_;
  const std::chrono::seconds silence_limit_;
  const StackSource stack_source_;
  HealthMonitor health_;
  TimelineBuffer timeline_;
  std::atomic<bool> has_reported_interruption_ = false;
  std::atomic<bool> has_reported_sync_ = false;
  std::atomic<bool> has_reported_commit_ = false;
  std::atomic<bool> is_link_down_ = false;

  // These belong to the background thread. A stack dump may keep the loop alive a moment longer.
  std::shared_ptr<asio::io_context> loop_;
  std::unique_ptr<ResumableChannel> channel_;
  std::optional<PingTimeout> ping_timeout_;
  bool has_heard_departure_ = false;
  bool has_sent_leave_ = false;
  ClockOffset clock_offset_;
  int clock_readings_due_ = 0;
  std::optional<std::uint64_t> unanswered_order_;  // It waits for the first readings of the clock.
  std::thread thread_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Welcome welcome_;  // Constant once the constructor has returned.
  std::unordered_map<std::string, std::string> values_;
  std::optional<Error> failure_;
  HostsChanged hosts_changed_;
  std::vector<int> unconnected_;
  std::uint64_t question_count_ = 0;
  bool has_left_ = false;

  // Held while watchers run, and never together with mutex_.
  std::mutex watch_mutex_;
  std::list<Watcher> watchers_;
  std::vector<GenerationEnd> endings_;
};

}  // namespace hvd
