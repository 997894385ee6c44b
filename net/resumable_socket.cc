#include "net/resumable_socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "common/scope_exit.h"
#include "net/blocking_io.h"
#include "net/link_health.h"

namespace hvd {

void ReplayBuffer::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    if (room() == 0) {
      if (spare_.empty()) spare_.push_back(std::make_unique_for_overwrite<Block::element_type>());
      blocks_.push_back(std::move(spare_.back()));
      spare_.pop_back();
    }
    const std::size_t count = std::min(bytes.size(), room());
    std::memcpy(blocks_.back()->data() + (kBlockBytes - room()), bytes.data(), count);
    end_ += count;
    bytes = bytes.subspan(count);
  }
}

std::span<std::byte> ReplayBuffer::at(std::uint64_t offset) const {
  const auto rest =
      std::span(*blocks_[(offset - begin_) / kBlockBytes]).subspan((offset - begin_) % kBlockBytes);
  return rest.first(std::min<std::uint64_t>(rest.size(), end_ - offset));
}

void ReplayBuffer::discard_before(std::uint64_t offset) {
  for (; begin_ + kBlockBytes <= offset; begin_ += kBlockBytes) {
    spare_.push_back(std::move(blocks_.front()));
    blocks_.pop_front();
  }
}

void ReplayBuffer::shrink(std::uint64_t offset) {
  discard_before(offset);
  spare_.clear();
  if (offset < end_) return;
  blocks_.clear();
  begin_ = end_;
}

namespace {

// Stands in the place of the callee's count.
constexpr std::uint64_t kUnknownStream = std::numeric_limits<std::uint64_t>::max();

// A shorter read takes this much from the kernel, so that a small message costs one system call.
constexpr std::size_t kReadAhead = 1024;

// An idle connection is probed after this time, so that it too notices an outage.
constexpr std::chrono::seconds kProbeDelay{1};
constexpr int kMostProbes = 127;  // The kernel's limit. It closes the connection after them.

void configure(int socket, std::chrono::seconds silence_limit) {
  const int yes = 1;
  ::setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes));
  probe_when_idle(socket, kProbeDelay, kProbeDelay + 2 * silence_limit / kMostProbes, kMostProbes);
}

bool is_sending(const tcp_info& info) {
  return info.tcpi_state == TCP_ESTABLISHED || info.tcpi_state == TCP_FIN_WAIT1;
}

// A fresh socket always has room for these few bytes, and a dead one fails its next read.
void send_count(const Descriptor& socket, std::uint64_t count) {
  ::send(socket.get(), &count, sizeof(count), MSG_NOSIGNAL);
}

std::uint64_t count_in(const std::string& bytes) {
  std::uint64_t count = 0;
  std::memcpy(&count, bytes.data(), sizeof(count));
  return count;
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

void ResumableSocket::on_change(std::function<void()> notify) {
  const Lock lock(mutex_);
  notify_ = std::move(notify);
}

void ResumableSocket::append(std::span<const std::byte> bytes) {
  const Lock lock(mutex_);
  if (bytes.size() > written_.room()) written_.discard_before(acknowledged());
  written_.append(bytes);
}

// Bytes that the peer's kernel has acknowledged are safe, since the peer empties a connection
// before it drops it.
std::uint64_t ResumableSocket::acknowledged() const {
  if (state_ != State::kFlowing) return 0;
  // A sandbox that hides this count hides outages too, so its streams never move.
  return flushed_ - std::min<std::uint64_t>(flushed_, unacknowledged_bytes(socket_.get()));
}

bool ResumableSocket::flush() {
  const Lock lock(mutex_);
  const bool is_flushed = flush_locked();
  if (!is_flushed && failure_) throw Error(*failure_);
  if (is_flushed) promised_ = flushed_;
  return is_flushed;
}

bool ResumableSocket::flush_locked() {
  const ScopeExit send_end([this] {
    if (has_ended_writing_ && state_ == State::kFlowing && flushed_ >= promised_) {
      ::shutdown(socket_.get(), SHUT_WR);
    }
  });
  while (flushed_ < written_.end()) {
    if (state_ != State::kFlowing || failure_) return false;
    std::array<iovec, 8> blocks{};
    msghdr message{.msg_iov = blocks.data()};
    std::uint64_t end = flushed_;
    while (end < written_.end() && message.msg_iovlen < blocks.size()) {
      const std::span<std::byte> bytes = written_.at(end);
      blocks[message.msg_iovlen++] = {bytes.data(), bytes.size()};
      end += bytes.size();
    }
    const ssize_t count = ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
    if (count < 0 && !would_block()) failure_ = system_error("send");
    flushed_ += std::max<ssize_t>(count, 0);
    if (flushed_ < end) return false;
  }
  return true;
}

void ResumableSocket::limit_unsent(std::size_t bytes) {
  const Lock lock(mutex_);
  most_unsent_ = static_cast<int>(bytes);
  apply_unsent_limit();
}

void ResumableSocket::apply_unsent_limit() {
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &most_unsent_, sizeof(most_unsent_));
}

std::size_t ResumableSocket::read(std::span<std::byte> room) {
  const Lock lock(mutex_);
  if (unread_offset_ == unread_.size()) {
    unread_.clear();
    unread_offset_ = 0;
    std::size_t count = 0;
    if (state_ == State::kFlowing && room.size() >= kReadAhead) {
      count = receive(room);
    } else if (state_ == State::kFlowing) {
      unread_.resize(kReadAhead);
      unread_.resize(receive(unread_));
    }
    if (count == 0 && unread_.empty() && failure_) throw Error(*failure_);
    if (unread_.empty()) return count;
  }
  const std::size_t count = std::min(room.size(), unread_.size() - unread_offset_);
  std::memcpy(room.data(), &unread_[unread_offset_], count);
  unread_offset_ += count;
  return count;
}

std::size_t ResumableSocket::receive(std::span<std::byte> room) {
  const ssize_t count = ::recv(socket_.get(), room.data(), room.size(), 0);
  if (count > 0) {
    received_ += count;
    return count;
  }
  // The errors of a connection that is being replaced mean nothing.
  if (state_ != State::kFlowing || failure_) return 0;
  // A peer that closes a stream before it has read our count resets it, and nothing is lost.
  const bool is_unused = received_ == 0 && written_.end() == 0;
  if (count == 0 || (errno == ECONNRESET && is_unused)) {
    has_seen_end_ = true;
  } else if (!would_block()) {
    failure_ = system_error("receive");
  }
  return 0;
}

pollfd ResumableSocket::poll_request(short events) const {
  const Lock lock(mutex_);
  if (flushed_ < written_.end()) events |= POLLOUT;
  pollfd request{.fd = -1, .events = events};
  if (state_ == State::kFlowing && events != 0) request.fd = socket_.get();
  if (unread_offset_ < unread_.size()) request.revents = static_cast<short>(events & POLLIN);
  if (failure_) request.revents = events;
  return request;
}

bool ResumableSocket::has_connected() const {
  const Lock lock(mutex_);
  return has_flowed_;
}

bool ResumableSocket::has_started() const {
  const Lock lock(mutex_);
  return has_flowed_ || socket_;
}

bool ResumableSocket::has_ended() const {
  const Lock lock(mutex_);
  return has_seen_end_ && unread_offset_ == unread_.size();
}

void ResumableSocket::end_writing() {
  const Lock lock(mutex_);
  has_ended_writing_ = true;
  flush_locked();
}

bool ResumableSocket::close(const std::function<bool()>& may_wait) {
  Lock lock(mutex_);
  notify_ = nullptr;
  const auto is_held_up = [&] {
    if (promised_ == 0 || failure_ || has_seen_end_ || state_ == State::kClosed) return false;
    if (state_ != State::kFlowing) return true;
    flush_locked();
    return is_sending(tcp_info_of(socket_.get())) && acknowledged() < promised_;
  };
  std::uint64_t arrived = 0;
  Deadline limit = Deadline::after(silence_limit_);
  bool has_given_up = false;
  while (!has_given_up && is_held_up()) {
    if (const std::uint64_t now_arrived = acknowledged(); now_arrived > arrived) {
      arrived = now_arrived;
      limit = Deadline::after(silence_limit_);
    }
    lock.unlock();
    has_given_up = !may_wait() || limit.has_passed();
    if (!has_given_up) ::poll(nullptr, 0, 1);
    lock.lock();
  }
  // A forked child may hold the connection too, and the peer must still see its end.
  ::shutdown(socket_.get(), SHUT_WR);
  socket_.close();
  state_ = State::kClosed;
  return !has_given_up;
}

std::chrono::milliseconds ResumableSocket::silence() {
  const Lock lock(mutex_);
  const auto since = [](Clock::time_point start) {
    return std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - start);
  };
  if (state_ == State::kClosed || has_seen_end_) return {};
  if (paused_since_) return since(*paused_since_);
  const tcp_info info = tcp_info_of(socket_.get());
  // Probes of a full window are minutes apart, so one unanswered probe may still be in flight.
  if (!is_sending(info) || (info.tcpi_retransmits == 0 && info.tcpi_probes < 2)) return {};
  // The outage may have begun just before the first probe.
  std::chrono::milliseconds time(info.tcpi_last_ack_recv);
  time -= std::min<std::chrono::milliseconds>(time, kProbeDelay);
  if (info.tcpi_retransmits == 0) return time;
  // A link that drops only large packets lets every fresh connection be made, and carries no data.
  if (const std::uint64_t arrived = acknowledged(); !stuck_since_ || arrived > stuck_at_) {
    stuck_since_ = Clock::now();
    stuck_at_ = arrived;
  }
  return std::max(time, since(*stuck_since_));
}

bool ResumableSocket::suspects_outage() const {
  const Lock lock(mutex_);
  if (state_ != State::kFlowing || has_seen_end_ || failure_) return false;
  const tcp_info info = tcp_info_of(socket_.get());
  return is_sending(info) && info.tcpi_retransmits + info.tcpi_probes > 0 &&
         std::chrono::milliseconds(info.tcpi_last_ack_recv) >
             kProbeDelay + 2 * std::chrono::microseconds(info.tcpi_rtt);
}

Clock::duration ResumableSocket::round_trip() const {
  const Lock lock(mutex_);
  return round_trip_;
}

bool ResumableSocket::is_closed() const {
  const Lock lock(mutex_);
  return state_ == State::kClosed;
}

bool ResumableSocket::is_abandoned() const {
  const Lock lock(mutex_);
  if (state_ != State::kFlowing) return last_attempt_ > 0 && !has_flowed_ && !socket_;
  char byte = 0;
  const ssize_t count = ::recv(socket_.get(), &byte, 1, MSG_PEEK);
  return received_ == 0 && (count == 0 || (count < 0 && !would_block()));
}

void ResumableSocket::tidy() {
  const Lock lock(mutex_);
  if (std::exchange(tidied_, written_.end()) != written_.end()) return;
  if (written_.begin() < written_.end()) written_.shrink(acknowledged());
  if (unread_.empty()) unread_.shrink_to_fit();
}

bool ResumableSocket::resume_as_caller(Descriptor fresh, std::string_view hello,
                                       const WaitLimit& wait_limit) {
  Lock lock(mutex_);
  if (state_ == State::kClosed) return true;
  set_state(State::kPaused);
  lock.unlock();
  send_all(fresh, hello, wait_limit);
  const std::string answer = receive_exactly(fresh, sizeof(std::uint64_t), wait_limit);
  if (answer.size() < sizeof(std::uint64_t)) throw Error(ErrorKind::kTransport, "it hung up");
  lock.lock();
  if (state_ == State::kClosed) return true;
  if (count_in(answer) == kUnknownStream) {
    lock.unlock();
    stay_as_caller();
    return false;
  }
  switch_to(std::move(fresh));
  replay_from(count_in(answer));
  return true;
}

void ResumableSocket::stay_as_caller() {
  const Lock lock(mutex_);
  if (state_ == State::kPaused && socket_) set_state(State::kFlowing);
}

void ResumableSocket::resume_as_callee(Descriptor fresh, std::uint64_t attempt) {
  const Lock lock(mutex_);
  if (state_ == State::kClosed) return refuse(fresh);
  if (attempt <= last_attempt_) return;
  last_attempt_ = attempt;
  read_count();  // The caller may have moved to the last connection without our noticing.
  if (state_ == State::kAwaitingCount) socket_.close();
  set_state(State::kAwaitingCount);
  switch_to(std::move(fresh));
}

void ResumableSocket::refuse(const Descriptor& fresh) { send_count(fresh, kUnknownStream); }

void ResumableSocket::catch_up(const WaitLimit& wait_limit) {
  Lock lock(mutex_);
  const std::uint64_t attempt = last_attempt_;
  const std::uint64_t end = written_.end();
  while (attempt == last_attempt_ && !failure_) {
    read_count();
    if (state_ == State::kFlowing) {
      flush_locked();
      if (notify_) notify_();
      if (flushed_ >= end) return;
    } else if (state_ != State::kAwaitingCount) {
      return;
    }
    pollfd request{socket_.get(), static_cast<short>(state_ == State::kFlowing ? POLLOUT : POLLIN)};
    lock.unlock();
    ::poll(&request, 1, WaitLimit::kCheckPeriod.count());
    if (!wait_limit.has_time_left()) return;
    lock.lock();
  }
}

void ResumableSocket::fail(const Error& cause) {
  const Lock lock(mutex_);
  if (!failure_) failure_ = cause;
  if (notify_) notify_();
}

void ResumableSocket::set_state(State next) {
  state_ = next;
  if (next == State::kFlowing) {
    has_flowed_ = true;
    paused_since_.reset();
  } else if (has_flowed_ && !paused_since_) {
    paused_since_ = Clock::now();
  }
  if (notify_) notify_();
}

// Empties the old connection, and tells the peer on the fresh one how far we have got.
void ResumableSocket::switch_to(Descriptor fresh) {
  for (std::size_t count = socket_ ? 1 : 0; count > 0;) {
    const std::size_t had = unread_.size();
    unread_.resize(had + ReplayBuffer::kBlockBytes);
    count = receive(std::span(unread_).subspan(had));
    unread_.resize(had + count);
  }
  reset_on_close(socket_.get());  // The peer is paused, and ignores the reset.
  socket_ = std::move(fresh);
  count_bytes_.clear();
  configure(socket_.get(), silence_limit_);
  apply_unsent_limit();
  round_trip_ = std::chrono::microseconds(tcp_info_of(socket_.get()).tcpi_rtt);
  send_count(socket_, received_);
}

void ResumableSocket::read_count() {
  if (state_ != State::kAwaitingCount) return;
  std::array<char, sizeof(std::uint64_t)> bytes{};
  const ssize_t count = ::recv(socket_.get(), bytes.data(), bytes.size() - count_bytes_.size(), 0);
  if (count > 0) {
    count_bytes_.append(bytes.data(), count);
    if (count_bytes_.size() == bytes.size()) replay_from(count_in(count_bytes_));
  } else if (count == 0 || !would_block()) {
    socket_.close();  // The caller gave up this attempt.
    set_state(State::kPaused);
  }
}

void ResumableSocket::replay_from(std::uint64_t offset) {
  if (offset < written_.begin() || offset > flushed_) {
    failure_.emplace(ErrorKind::kProtocol, "it asked again for bytes that we do not have");
  } else {
    flushed_ = offset;
  }
  set_state(State::kFlowing);
}

}  // namespace hvd
