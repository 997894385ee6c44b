// Connects named streams between processes, and reconnects them after an outage.
//
// The end that dialled a stream watches it. When its packets go unanswered, it dials again and
// again, so that the stream resumes as soon as the link is back.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <tuple>

#include "common/log.h"
#include "net/listener.h"
#include "net/resumable_socket.h"

namespace hvd {

// Where a Connector listens, as a record of common/wire.h. Each has its own secret, so a call that
// reaches any other listener fails.
struct ConnectorAddress {
  std::string host;
  std::uint16_t port = 0;
  std::string secret;
};
inline auto fields_of(ConnectorAddress& it) { return std::tie(it.host, it.port, it.secret); }

// Any thread may call it. It has no port and no thread until they are needed.
class Connector {
 public:
  using Socket = std::shared_ptr<ResumableSocket>;

  // Peers reach this process at `host`.
  Connector(std::string host, std::chrono::seconds silence_limit, Log log);
  Connector(const Connector&) = delete;
  Connector& operator=(const Connector&) = delete;
  ~Connector();

  // Starts to listen, the first time.
  const ConnectorAddress& listen();

  // These two return at once, with a socket that connects in the background. A name is used only
  // once at each callee. If the first connection cannot be made within the silence limit, the
  // caller's socket fails with an error that names the host and the port.
  Socket dial(const ConnectorAddress& callee, const std::string& name);
  // It does not matter whether the caller has come yet.
  Socket accept(const std::string& name);

  // `notify` is told the name of each stream that arrives before accept() has asked for it. It must
  // be quick and must not call this method. It is not called again once it has been replaced.
  void on_unexpected(std::function<void(const std::string& name)> notify);

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Dialled {
    ConnectorAddress callee;
    std::string name;
    std::weak_ptr<ResumableSocket> socket;
    std::uint64_t attempts = 0;
    bool is_dialling = false;
    bool was_suspect = false;
    bool is_given_up = false;  // The callee has closed the stream.
  };
  struct Accepted {
    std::weak_ptr<ResumableSocket> socket;
    Socket unclaimed;  // Keeps the socket alive until accept() takes it.
  };
  struct Task {
    std::thread thread;
    bool has_ended = false;
  };

  void start_task(const char* name, std::function<void()> body);
  WaitLimit limit_of(Deadline deadline, const ResumableSocket* socket = nullptr);
  void watch();
  void look_after(const Socket& socket) const;
  void look_for_outages();
  void start_dialling(Dialled& stream, Socket socket);
  bool dial_until_connected(Dialled& stream, ResumableSocket& socket);
  void answer(Descriptor fresh);

  const std::chrono::seconds silence_limit_;
  const Log log_;
  ConnectorAddress address_;
  std::once_flag listens_;
  std::optional<BackgroundListener> listener_;

  std::mutex mutex_;  // Guards the members below.
  std::condition_variable closing_;
  bool is_closing_ = false;
  std::list<Dialled> dialled_;
  std::map<std::string, Accepted> accepted_;
  std::list<Task> tasks_;
  std::thread watcher_;

  std::mutex notify_mutex_;
  std::function<void(const std::string&)> on_unexpected_;
};

}  // namespace hvd
