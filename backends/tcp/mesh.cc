#include "backends/tcp/mesh.h"

#include <fmt/core.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "common/wire.h"

namespace hvd {
namespace {

// A few round trips of a cluster's network. Waking from sleep would take as long as one of them.
constexpr std::chrono::microseconds kSpinForAnswer{250};

std::string address_key(int rank) { return fmt::format("address/{}", rank); }

}  // namespace

void publish_address(const Group& group) {
  group.session->put(address_key(group.members[group.rank]),
                     encode_record(group.connector->listen()));
}

ConnectorAddress address_of(const Group& group, int member, const InterruptCheck& check) {
  return decode_record<ConnectorAddress>(
      group.session->get(address_key(group.members[member]), check));
}

std::string stream_name(std::string_view link, std::size_t index) {
  return fmt::format("{}#{}", link, index);
}

Mesh::Mesh(Group group)
    : group_(std::move(group)),
      bell_(Descriptor::checked(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC), "create an eventfd")),
      links_(group_.size()) {}

Mesh::~Mesh() {
  close([this] { return !failure_.is_raised() || is_shut_down_; });
}

void Mesh::close(const std::function<bool()>& may_wait) {
  watches_.clear();
  end_writing();  // A peer that closes too then answers without its delay for acknowledgements.
  bool is_patient = true;
  for (const Link::Socket& socket : sockets_) {
    is_patient &= socket->close([&] { return is_patient && may_wait(); });
  }
}

void Mesh::end_writing() {
  const std::scoped_lock lock(sockets_mutex_);
  for (const Link::Socket& socket : sockets_) socket->end_writing();
}

template <typename Action>
void Mesh::guarded(int peer, Action action) {
  try {
    action();
  } catch (const Error& error) {
    failure_.raise({ErrorKind::kTransport,
                    fmt::format("cannot talk to {}: {}", group_.describe(peer), error.what()),
                    error.code()});
    failure_.throw_if_raised();
  }
}

void Mesh::add_link(int peer, const std::string& name, std::size_t streams,
                    const ConnectorAddress* callee) {
  const auto address = callee != nullptr ? std::optional(*callee) : std::nullopt;
  const auto open = [=, this](std::size_t index) {
    const std::string stream = stream_name(name, index);
    Link::Socket socket =
        address ? group_.connector->dial(*address, stream) : group_.connector->accept(stream);
    {
      const std::scoped_lock lock(sockets_mutex_);
      sockets_.push_back(socket);
    }
    socket->on_change([this] { nudge(); });
    watches_.push_back(group_.session->health().watch_link([socket] { return socket->silence(); },
                                                           group_.members[peer]));
    return socket;
  };
  links_[peer] = std::make_unique<Link>(streams, address.has_value(), open);
}

// Of each two members, the one with the higher index dials the other.
void Mesh::connect(const std::vector<int>& peers, std::size_t streams,
                   const InterruptCheck& check) {
  // During set-up nobody else would tell us that the peer we are waiting for has died.
  const Session::Watch watch = group_.session->watch([this](const GenerationEnd& ending) {
    if (!ending.progress) abort(ending.error);
  });
  const InterruptCheck may_go_on = [&] {
    failure_.throw_if_raised();
    if (check) check();
  };
  for (const int peer : peers) {
    if (links_[peer]) continue;
    const std::string name = fmt::format("{}/{}", group_.name, std::max(peer, group_.rank));
    if (peer > group_.rank) {
      add_link(peer, name, streams, nullptr);
    } else {
      const ConnectorAddress callee = address_of(group_, peer, may_go_on);
      add_link(peer, name, streams, &callee);
    }
  }
  for (const int peer : peers) {
    const auto is_connected = [&] { return link(peer).first_socket()->has_connected(); };
    try {
      while (!wait({.peers = {&peer, 1},
                    .control_only = true,
                    .deadline = Deadline::after(WaitLimit::kCheckPeriod)},
                   is_connected)) {
        may_go_on();
      }
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kTransport) {
        group_.session->note_no_connection(group_.members[peer]);
      }
      throw;
    }
  }
}

void Mesh::send_control(int peer, std::uint64_t tag, std::span<const std::byte> bytes) {
  guarded(peer, [&] { link(peer).send_control(tag, bytes); });
}

void Mesh::throw_if_ended(int peer, bool control_only) {
  if (!link(peer).has_ended(control_only)) return;
  guarded(peer, [] { throw Error(ErrorKind::kTransport, "it has closed the connection"); });
}

bool Mesh::is_flushed(std::span<const int> peers, bool control_only) const {
  return std::ranges::all_of(peers,
                             [&](int peer) { return links_[peer]->is_flushed(control_only); });
}

bool Mesh::wait(const Wait& how, const std::function<bool()>& is_done) {
  failure_.throw_if_raised();
  const Deadline spin_limit = Deadline::after(spins_ ? kSpinForAnswer : Clock::duration());
  for (bool is_late = false; !is_done();) {
    failure_.throw_if_raised();
    if (is_late || (how.is_wakeable && woken_.exchange(false))) return false;
    // What has arrived is taken even after the deadline.
    is_late = !serve(how, spin_limit) && how.deadline.has_passed();
  }
  return true;
}

// Waits until a socket is ready or the bell rings, and then reads and writes once. Returns whether
// anything was ready.
bool Mesh::serve(const Wait& how, Deadline spin_limit) {
  requests_.assign(1, {.fd = bell_.get(), .events = POLLIN});
  for (const int peer : how.peers) {
    guarded(peer, [&] { link(peer).prepare(requests_, how.control_only); });
  }
  poll_requests(how.deadline, spin_limit);
  if (eventfd_t rings = 0; requests_.front().revents != 0) ::eventfd_read(bell_.get(), &rings);
  const pollfd* next = requests_.data() + 1;
  for (const int peer : how.peers) {
    guarded(peer, [&] { next += link(peer).advance(next, how.control_only); });
  }
  return std::ranges::any_of(requests_, [](const pollfd& request) { return request.revents != 0; });
}

void Mesh::poll_requests(Deadline deadline, Deadline spin_limit) {
  // Those that are ready already need no wait, and poll() would forget about them.
  ready_beforehand_.clear();
  for (const pollfd& request : requests_) ready_beforehand_.push_back(request.revents);
  const bool waits = std::ranges::count(ready_beforehand_, 0) == std::ssize(requests_);
  while (true) {
    const bool spins = waits && !spin_limit.has_passed() && !deadline.has_passed();
    const std::chrono::nanoseconds time =
        waits && !spins ? std::min<Clock::duration>(deadline.remaining(), std::chrono::hours(1))
                        : Clock::duration();
    const timespec timeout{time.count() / std::nano::den, time.count() % std::nano::den};
    const int count = ::ppoll(requests_.data(), requests_.size(), &timeout, nullptr);
    if (count < 0 && errno != EINTR) {
      // EINVAL means that there are more requests than the process may have descriptors.
      throw system_error("wait for the network", errno == EINVAL ? EMFILE : errno);
    }
    if (count != 0 || !spins) break;
    ::sched_yield();  // In case the peer needs this core.
  }
  for (std::size_t index = 0; index < requests_.size(); ++index) {
    requests_[index].revents =
        static_cast<short>(requests_[index].revents | ready_beforehand_[index]);
  }
}

void Mesh::nudge() const { ::eventfd_write(bell_.get(), 1); }

void Mesh::wake() {
  woken_ = true;
  nudge();
}

void Mesh::abort(const Error& cause) {
  if (!failure_.is_raised()) is_shut_down_ = cause.kind() == ErrorKind::kShutDown;
  failure_.raise(cause);
  nudge();
}

}  // namespace hvd
