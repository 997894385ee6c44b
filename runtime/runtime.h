// One rank of one job, from init to shutdown. It has no globals, so ranks can be threads.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "rendezvous/session.h"
#include "runtime/layout.h"
#include "runtime/mail/mail.h"
#include "runtime/process_sets.h"
#include "runtime/settings.h"

namespace hvd {

class Runtime {
 public:
  // Blocks until every rank has joined and all are connected.
  explicit Runtime(const Settings& settings, const InterruptCheck& check = nullptr);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  const Layout& layout() const { return layout_; }
  ProcessSets& process_sets() { return *sets_; }
  // That of the process set of all ranks.
  Engine& engine() { return *sets_->world().engine; }
  Mail& mail() { return *mail_; }
  GpuContext& gpu() { return *gpu_; }
  // Null in a process on its own.
  Session* session() { return session_ ? &*session_ : nullptr; }

  // Through the launcher if there is one, and else in the log.
  void warn_once(const std::string& topic, const std::string& text);

  // Only rank 0 records.
  void start_timeline(const std::string& path, bool marks_cycles);
  void stop_timeline() { timeline_.stop(); }

  // Leaves the job. Other threads may be in calls of its parts, which then fail.
  void shut_down();

 private:
  bool try_to_connect(const Settings& settings, const InterruptCheck& check);
  void join(const Settings& settings, const InterruptCheck& check);
  void connect(const Settings& settings, const InterruptCheck& check);
  std::string find_address(const Settings& settings, const InterruptCheck& check);
  void pin_engine(const Settings& settings);

  Log log_;
  std::mutex topics_mutex_;
  std::set<std::string> warned_topics_;
  Layout layout_;
  Timeline timeline_;
  std::optional<Session> session_;
  std::unique_ptr<GpuContext> gpu_;
  std::optional<Mail> mail_;
  std::optional<ProcessSets> sets_;
  Session::Watch watch_;
  Registration reporting_;
};

}  // namespace hvd
