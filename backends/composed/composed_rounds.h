// Runs a negotiation round in three stages: within each host, between the hosts' leaders, and back.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "backends/interface/backend.h"

namespace hvd {

// A helper thread, so that a rank can wait for shared memory and for the network at once.
// Only one thread at a time may use it. The helper starts at the first use.
class SideThread {
 public:
  using Task = std::function<void()>;

  SideThread() = default;
  SideThread(const SideThread&) = delete;
  SideThread& operator=(const SideThread&) = delete;
  ~SideThread();

  // Runs `there` on the helper thread while the caller runs `here`, and returns when both have
  // ended. Rethrows the exception of `here`, or else that of `there`.
  void run_both(const Task& there, const Task& here);

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  const Task* task_ = nullptr;
  std::exception_ptr thrown_;
  bool is_closing_ = false;
  std::thread thread_;
};

class ComposedRounds final : public Rounds {
 public:
  // Only a host's leader has `between_hosts`.
  ComposedRounds(Rounds& within_host, Rounds* between_hosts, bool is_alone_on_host,
                 SideThread& side, MergeMessages merge);

  void begin(std::string_view message, const InlinePayload& payload, bool peers_may_sleep) override;
  const RoundResult* await_end(Deadline deadline) override;
  bool await_peer(Deadline deadline) override;
  void wake() override;

 private:
  enum class Stage : std::uint8_t { kGathering, kExchanging, kSharing };

  bool advance(Deadline deadline);
  bool await_peer_once(Deadline deadline);

  Rounds* within_;
  Rounds* between_;
  bool is_alone_;
  SideThread* side_;
  MergeMessages merge_;

  Stage stage_ = Stage::kGathering;
  bool peers_may_sleep_ = false;
  Reduction reduction_;
  RoundResult result_;
  // wake() wakes both stages, and one of them keeps a stale wake-up. This flag marks a real one.
  std::atomic<bool> woken_ = false;
};

}  // namespace hvd
