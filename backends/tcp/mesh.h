// A rank's links to the members of its group, and the loop that waits for them.
//
// There is no I/O thread: the thread that waits reads and writes the sockets itself.
#pragma once

#include <poll.h>

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "backends/interface/first_error.h"
#include "backends/interface/group.h"
#include "backends/tcp/link.h"
#include "common/deadline.h"
#include "common/descriptor.h"

namespace hvd {

// Enough flows to fill a link that caps each at an eighth of its rate, even if some share a path.
inline constexpr std::size_t kStreamsPerHost = 16;

// Starts this rank's listener, and tells the job where it is. Peers wait for that to dial it.
void publish_address(const Group& group);
ConnectorAddress address_of(const Group& group, int member, const InterruptCheck& check);
// The name by which the connector knows one stream of a link.
std::string stream_name(std::string_view link, std::size_t index);

// Only one thread at a time may drive it. Any thread may call nudge(), wake() and abort(). A broken
// link throws an Error of kind kTransport, after which the mesh can only be destroyed.
class Mesh {
 public:
  struct Wait {
    // The peers whose links are served meanwhile.
    std::span<const int> peers;
    bool control_only = false;
    bool is_wakeable = false;
    Deadline deadline = Deadline::never();
  };

  explicit Mesh(Group group);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh();

  const Group& group() const { return group_; }

  // Adds a link to each of `peers` that has none, and blocks until they are connected. Each of them
  // must call it with us and with as many streams, however late.
  void connect(const std::vector<int>& peers, std::size_t streams, const InterruptCheck& check);
  // Adds one link, which connects in the background. Only the end that dials passes the address.
  void add_link(int peer, const std::string& name, std::size_t streams,
                const ConnectorAddress* callee);

  Link& link(int peer) { return *links_[peer]; }
  void send_control(int peer, std::uint64_t tag, std::span<const std::byte> bytes);
  // For a wait that needs more from `peer`.
  void throw_if_ended(int peer, bool control_only);
  bool is_flushed(std::span<const int> peers, bool control_only) const;

  // Serves the links until `is_done`, which may start further transfers. Returns false if woken or
  // past the deadline.
  bool wait(const Wait& how, const std::function<bool()>& is_done);

  // Sets whether a wait may spin for a moment before it sleeps.
  void allow_spinning(bool allowed) { spins_ = allowed; }

  // Makes the current wait look at its condition again.
  void nudge() const;
  // Makes the current wakeable wait, or else the next one that would block, return early.
  void wake();
  void abort(const Error& cause);
  // Lets the peers see the end of their links, after what has been flushed. Any thread may call it.
  void end_writing();

  // Waits for the last bytes to arrive, as ResumableSocket::close() does. So does the destructor,
  // unless something has failed.
  void close(const std::function<bool()>& may_wait);

 private:
  template <typename Action>
  void guarded(int peer, Action action);
  bool serve(const Wait& how, Deadline spin_limit);
  void poll_requests(Deadline deadline, Deadline spin_limit);

  Group group_;
  Descriptor bell_;                           // An eventfd, which interrupts poll(2).
  std::vector<std::unique_ptr<Link>> links_;  // By member.
  std::vector<Registration> watches_;
  std::vector<pollfd> requests_;
  std::vector<short> ready_beforehand_;
  bool spins_ = false;
  std::atomic<bool> woken_ = false;
  FirstError failure_;
  std::atomic<bool> is_shut_down_ = false;  // The failure is only that some rank has left.
  std::mutex sockets_mutex_;
  std::vector<Link::Socket> sockets_;  // Of all links.
};

}  // namespace hvd
