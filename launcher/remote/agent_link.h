// The launcher's end of the connection to one host's agent, from starting it until it is gone.
#pragma once

#include <sys/resource.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/variables.h"
#include "launcher/agent/greeting.h"
#include "launcher/agent/protocol.h"
#include "launcher/remote/agent_process.h"
#include "launcher/system/event_loop.h"
#include "net/channel.h"
#include "net/listener.h"

namespace hvd::launcher {

// Accepts the connection of an agent whose remote shell has no stdin. See agent/greeting.h.
// The connection is encrypted, and each end proves itself by its key or by a one-time secret.
class CallBack {
 public:
  // `on_call` may destroy this object.
  CallBack(EventLoop& loop, std::vector<std::string> addresses, EncryptedConnectionHandler on_call);
  CallBack(const CallBack&) = delete;
  CallBack& operator=(const CallBack&) = delete;
  ~CallBack();

  // For an agent whose stdout is not relayed either: writes a secret to a file under the home
  // directory that only the user can read.
  void leave_secret_in_file();
  // For an agent whose greeting has named its key. Its connection is accepted only after this.
  void expect(const Credentials& credentials);

  std::vector<std::string> agent_arguments() const;

 private:
  EventLoop* loop_;
  std::vector<std::string> addresses_;
  EncryptedConnectionHandler on_call_;
  Descriptor socket_;
  std::uint16_t port_;
  std::string file_;
  std::optional<AuthenticatingListener> listener_;
};

// Reads the output of a remote shell. It finds the agent's greeting there, and keeps the end of the
// rest for error messages.
class ShellOutput {
 public:
  // Both handlers are optional, and may destroy this object.
  struct Handlers {
    // An agent sends nothing after its greeting until it gets an order, so no frame has been
    // consumed.
    std::function<void(const Hello& hello)> on_hello;
    std::function<void()> on_end;
  };

  ShellOutput(EventLoop& loop, Descriptor stream, Handlers handlers = {});

  bool has_ended() const { return has_ended_; }
  // The end of the output, including unread bytes and excluding the greeting.
  std::string last_output();
  Descriptor duplicate_stream() const;

 private:
  void on_readable();
  // Returns the greeting, if it has arrived.
  std::optional<Hello> read_some();

  Watch stream_;
  Handlers handlers_;
  std::string lines_;
  std::string unfinished_line_;
  bool has_ended_ = false;
};

// The settings of a link. All but `host` are the same for every link of a job.
struct LinkSettings {
  std::vector<std::string> addresses;  // At which agents may reach this machine.
  std::uint16_t port = 0;              // The rendezvous server's port.
  std::string secret;
  std::chrono::seconds start_limit{};
  rlimit descriptor_limit{};
  std::chrono::seconds silence_limit{kDefaultSilenceSeconds};
  int host = 0;  // The launcher's number for the agent's host.
};

// Nothing blocks, so all hosts start side by side. Destroying the link makes the agent kill its
// ranks, just as the launcher's death does.
class AgentLink {
 public:
  struct Handlers {
    std::function<void(const std::string& text)> on_note;  // For --verbose.
    // The scheduler's remote shell has failed, and the link tries SSH next.
    std::function<void(const std::string& warning)> on_fallback;
    // The agent has reached the rendezvous server, and takes orders from now on.
    std::function<void(const report::Ready&)> on_ready;
    // The agent did not get ready. No other handler runs after this.
    std::function<void(const StartFailure& failure)> on_start_failure;
    // If this throws an Error, the link closes.
    std::function<void(const Report&)> on_report;
    // Runs once, last, when the agent is gone. `error` is empty if it finished its work.
    std::function<void(const std::string& error)> on_end;
  };

  AgentLink(EventLoop& loop, Route route, LinkSettings settings, Handlers handlers);

  bool is_starting() const { return !is_ready_ && !has_ended_; }
  bool is_connected() const { return is_ready_ && channel_ && !finished_; }
  // Abandons the agent. No handler runs after this.
  void cancel();

  // While the agent is starting, orders are queued. They follow those that on_ready sends.
  void send(const Order& order);
  // Grants credit for the output that the agent has sent. Small amounts are batched.
  void renew_credit(Stream stream);
  // Call it on SIGCHLD.
  void check_process();

 private:
  void start();
  void disconnect();
  bool start_again();
  void on_hello(const Hello& hello);
  void on_call(EncryptedSocket connection);
  bool check_version(const Hello& hello);
  void open_channel(Descriptor stream, std::optional<Tls> tls);
  void send_connect();
  void on_frame(std::string_view frame);
  void on_ready(const report::Ready& ready);
  void on_close(const std::string& reason);
  void on_process_exit(const ExitStatus& status);
  void on_start_timeout();

  void end_when_settled();
  void end();
  void fail_to_start(const StartFailure& failure);
  void fall_back_to_ssh(const StartFailure& failure);
  std::string explain_loss() const;
  std::string shell_output() const;
  Clock::duration time_for_a_step() const;

  EventLoop* loop_;
  Route route_;
  LinkSettings settings_;
  Handlers handlers_;
  Deadline start_deadline_;
  Timer start_timer_{*loop_};
  Timer end_timer_{*loop_};

  std::optional<KeyPair> keys_;  // Set unless the way to the agent is private already.
  std::optional<AgentProcess> process_;
  std::optional<CallBack> call_back_;
  std::unique_ptr<ShellOutput> output_;  // Until the agent's greeting.
  std::unique_ptr<ShellOutput> replaced_output_;
  std::unique_ptr<ShellOutput> errors_;
  std::unique_ptr<Channel> channel_;

  std::vector<Order> waiting_orders_;
  PerStream<int> used_credit_;
  std::optional<ExitStatus> process_status_;
  std::optional<report::Finished> finished_;
  std::string close_reason_;
  int retries_ = 0;
  bool has_greeted_ = false;
  bool has_called_back_ = false;
  bool is_ready_ = false;
  bool has_ended_ = false;
};

}  // namespace hvd::launcher
