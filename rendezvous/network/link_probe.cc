#include "rendezvous/network/link_probe.h"

#include <poll.h>
#include <sys/socket.h>

#include <utility>

#include <asio/io_context.hpp>

#include "common/error.h"
#include "common/thread.h"
#include "rendezvous/dial.h"
#include "rendezvous/frame.h"

namespace hvd {
namespace {

// Repeats a send or a receive of `size` bytes, from the offset that it is given, until all is done.
template <typename Step>
void complete(const Descriptor& socket, short event, std::size_t size, const Patience& patience,
              Step step) {
  for (std::size_t done = 0; done < size;) {
    await_socket(socket, event, patience);
    const ssize_t count = step(done);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    if (count <= 0) throw Error(ErrorKind::kTransport, "it hung up during a probe");
    done += count;
  }
}

}  // namespace

ProbeTarget::ProbeTarget(const Secret& secret, const Log& log)
    : loop_(std::make_unique<asio::io_context>(1)),
      gate_(*loop_, listen(), secret, log, [this](Descriptor socket) { serve(std::move(socket)); }),
      thread_(start_thread("hvd-probe", [this] { loop_->run(); })) {}

ProbeTarget::~ProbeTarget() {
  loop_->stop();
  thread_.join();
}

Descriptor ProbeTarget::listen() {
  Descriptor listener = Endpoint::any().listen();
  port_ = Endpoint::of(listener).port();
  return listener;
}

void ProbeTarget::serve(Descriptor socket) {
  const auto channel = channels_.emplace(channels_.end());
  *channel = std::make_unique<Channel>(
      *loop_, std::move(socket), kMaxProbeBytes,
      Channel::Handlers{
          .on_frame = [channel](std::string_view /*probe*/) { (*channel)->send(""); },
          .on_close = [this,
                       channel](const std::string& /*reason*/) { channels_.erase(channel); }});
}

Clock::duration time_probe(const Descriptor& socket, std::size_t bytes, int repeats,
                           const Patience& patience) {
  std::string probe;
  append_frame(probe, std::string(bytes, '\0'));
  std::string answer;
  append_frame(answer, "");
  Clock::duration shortest = Clock::duration::max();
  for (int repeat = 0; repeat < repeats; ++repeat) {
    const Clock::time_point start = Clock::now();
    complete(socket, POLLOUT, probe.size(), patience, [&](std::size_t done) {
      return ::send(socket.get(), probe.data() + done, probe.size() - done, MSG_NOSIGNAL);
    });
    complete(socket, POLLIN, answer.size(), patience, [&](std::size_t done) {
      return ::recv(socket.get(), answer.data() + done, answer.size() - done, 0);
    });
    shortest = std::min(shortest, Clock::now() - start);
  }
  return shortest;
}

}  // namespace hvd
