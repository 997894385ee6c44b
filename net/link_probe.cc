#include "net/link_probe.h"

#include <utility>

#include "common/error.h"
#include "net/blocking_io.h"
#include "net/frame.h"

namespace hvd {

ProbeTarget::ProbeTarget(const Secret& secret, const Log& log)
    : listener_("hvd-probe", Endpoint::any(), secret, log,
                [this](Descriptor socket) { serve(std::move(socket)); }) {}

// The channels must close after the listener's thread has ended, and before its loop is destroyed.
ProbeTarget::~ProbeTarget() {
  listener_.stop();
  channels_.clear();
}

void ProbeTarget::serve(Descriptor socket) {
  const auto channel = channels_.emplace(channels_.end());
  *channel = std::make_unique<Channel>(
      listener_.loop(), std::move(socket), kMaxProbeBytes,
      Channel::Handlers{
          .on_frame = [channel](std::string_view /*probe*/) { (*channel)->send(""); },
          .on_close = [this,
                       channel](const std::string& /*reason*/) { channels_.erase(channel); }});
}

Clock::duration time_probe(const Descriptor& socket, std::size_t bytes, int repeats,
                           const WaitLimit& wait_limit) {
  std::string probe;
  append_frame(probe, std::string(bytes, '\0'));
  std::string answer;
  append_frame(answer, "");
  Clock::duration shortest = Clock::duration::max();
  for (int repeat = 0; repeat < repeats; ++repeat) {
    const Clock::time_point start = Clock::now();
    if (!send_all(socket, probe, wait_limit) ||
        receive_exactly(socket, answer.size(), wait_limit) != answer) {
      throw Error(ErrorKind::kTransport, "it hung up during a probe");
    }
    shortest = std::min(shortest, Clock::now() - start);
  }
  return shortest;
}

}  // namespace hvd
