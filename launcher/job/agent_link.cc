#include "launcher/job/agent_link.h"

#include <fmt/format.h>
#include <sys/socket.h>

#include <array>
#include <csignal>
#include <random>
#include <utility>

#include "common/error.h"
#include "launcher/system/descriptors.h"

namespace hvd::launcher {
namespace {

// A remote shell and its streams end together, unless a login script left a process holding them.
constexpr std::chrono::seconds kSettleLimit{2};
// A login that sshd rejected is retried after a random pause of up to this long, which doubles each
// time.
constexpr int kFirstRetryMilliseconds = 500;
constexpr int kMaxRetries = 6;

// The keeper reports a killed agent as a shell does, with status 128 + the signal.
ExitStatus agent_status(const ExitStatus& keeper) {
  const bool was_killed = keeper.code > 128 && keeper.code < 128 + NSIG;
  return was_killed ? ExitStatus{.signal = keeper.code - 128} : keeper;
}

}  // namespace

AgentLink::AgentLink(EventLoop& loop, Route route, LinkSettings settings, Handlers handlers)
    : loop_(&loop),
      route_(std::move(route)),
      settings_(std::move(settings)),
      handlers_(std::move(handlers)),
      start_deadline_(Deadline::after(settings_.start_limit)) {
  start_timer_.set(start_deadline_.time(), [this] { on_start_timeout(); });
  start();
}

void AgentLink::call_off() {
  has_ended_ = true;
  start_timer_.cancel();
  end_timer_.cancel();
  channel_.reset();
  output_.reset();
  replaced_output_.reset();
  errors_.reset();
  call_back_.reset();
  carrier_.reset();
}

void AgentLink::send(const Order& order) {
  if (is_starting()) {
    waiting_orders_.push_back(order);
  } else if (channel_) {
    channel_->send(encode(order));
  }
}

void AgentLink::renew_credit(Stream stream) {
  if (used_credit_[stream] < kOutputWindow / 2) return;
  send(order::Credit{stream, std::exchange(used_credit_[stream], 0)});
}

void AgentLink::check_process() {
  if (carrier_) carrier_->check_process();
}

void AgentLink::start() {
  std::array<int, 2> pair{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair.data()) != 0) {
    throw system_error("connect to an agent");
  }
  Descriptor ours(pair[0]);
  Carrier::Ends theirs{.stream = Descriptor(pair[1])};
  if (!route_.is_local()) {
    Pipe errors = Pipe::open();
    errors_ = std::make_unique<ShellOutput>(*loop_, std::move(errors.reader));
    theirs.errors = std::move(errors.writer);
  }
  Carrier::Request request{.route = route_,
                           .deadline = Deadline::after(time_for_a_step()),
                           .descriptor_limit = settings_.descriptor_limit};
  if (route_.transport == Transport::kShell) {
    call_back_.emplace(*loop_, settings_.addresses,
                       [this](Descriptor socket) { on_call(std::move(socket)); });
    if (route_.is_mute) call_back_->leave_secret_in_file();
    request.agent_arguments = call_back_->agent_arguments();
    write_all(ours.get(), kKnock);
  }
  await_hello(std::move(ours));
  carrier_.emplace(
      *loop_, std::move(request), std::move(theirs),
      Carrier::Handlers{
          .on_note = handlers_.on_note,
          .on_exit = [this](const ExitStatus& status) { on_carrier_exit(status); },
          .on_failure = [this](const StartFailure& failure) { fail_to_start(failure); }});
}

bool AgentLink::start_again() {
  if (!carrier_status_ || !was_turned_away(route_, *carrier_status_, shell_output())) return false;
  std::random_device random;
  const std::chrono::milliseconds pause(random() % (kFirstRetryMilliseconds << retries_));
  if (retries_++ == kMaxRetries || pause >= time_for_a_step()) return false;
  handlers_.on_note("sshd turned us away; trying again");
  carrier_status_.reset();
  output_.reset();
  end_timer_.set(Clock::now() + pause, [this] { start(); });
  return true;
}

void AgentLink::await_hello(Descriptor stream) {
  output_ = std::make_unique<ShellOutput>(
      *loop_, std::move(stream),
      ShellOutput::Handlers{.on_hello = [this](const Hello& hello) { on_hello(hello); },
                            .on_end = [this] { end_when_settled(); }});
}

void AgentLink::on_hello(const Hello& hello) {
  if (hello.version != agent_version()) {
    fail_to_start(explain_other_version(hello.version, agent_version()));
    return;
  }
  if (!hello.call_secret.empty() && call_back_) {
    call_back_->expect(Secret(hello.call_secret));
    return;
  }
  has_greeted_ = true;
  call_back_.reset();
  channel_ = std::make_unique<Channel>(
      loop_->context(), output_->duplicate_stream(), kMaxAgentFrame,
      Channel::Handlers{.on_frame = [this](std::string_view frame) { on_frame(frame); },
                        .on_close = [this](const std::string& why) { on_close(why); }});
  output_.reset();
  const auto limit = std::chrono::ceil<std::chrono::milliseconds>(time_for_a_step());
  channel_->send(
      encode(order::Meet{settings_.addresses, settings_.port, settings_.secret,
                         static_cast<std::uint64_t>(limit.count()), route_.is_local(),
                         settings_.host, static_cast<int>(settings_.silence_limit.count())}));
}

void AgentLink::on_call(Descriptor socket) {
  if (std::exchange(has_called_back_, true)) return;
  end_timer_.cancel();  // A remote shell that detaches has exited already.
  handlers_.on_note("the remote shell relays no input, so the agent has called back");
  replaced_output_ = std::move(output_);  // Closing it could end the remote shell.
  await_hello(std::move(socket));
}

void AgentLink::on_frame(std::string_view frame) {
  const Report report = decode_report(frame);
  if (const auto* ready = std::get_if<report::Ready>(&report)) {
    on_ready(*ready);
  } else if (const auto* finished = std::get_if<report::Finished>(&report)) {
    finished_ = *finished;
    on_close("");
  } else if (is_ready_) {
    if (const auto* output = std::get_if<report::Output>(&report)) {
      used_credit_[output->stream] += static_cast<int>(output->bytes.size());
    }
    handlers_.on_report(report);
  }
}

void AgentLink::on_ready(const report::Ready& ready) {
  if (is_ready_) throw Error(ErrorKind::kProtocol, "it got ready twice");
  if (!ready.error.empty()) {
    fail_to_start(explain_unreachable_launcher(ready.error));
    return;
  }
  is_ready_ = true;
  start_timer_.cancel();
  handlers_.on_ready(ready);
  for (const Order& order : std::exchange(waiting_orders_, {})) send(order);
}

void AgentLink::on_close(const std::string& reason) {
  close_reason_ = reason;
  channel_.reset();
  end_when_settled();
}

void AgentLink::on_carrier_exit(const ExitStatus& status) {
  carrier_status_ = status;
  end_when_settled();
}

void AgentLink::on_start_timeout() {
  if (has_greeted_) {
    fail_to_start(explain_unreachable_launcher(
        fmt::format("no answer from {} in time", fmt::join(settings_.addresses, ", "))));
  } else {
    fail_to_start(explain_silence(route_, settings_.start_limit, shell_output()));
  }
}

// Waits for both the end of the stream, which has the agent's last output, and the exit status of
// its process.
void AgentLink::end_when_settled() {
  const bool is_stream_open = channel_ || (output_ && !output_->has_ended());
  if (!is_stream_open && carrier_status_) {
    end();
    return;
  }
  // An agent that has connected back outlives its remote shell, and one that has not yet greeted
  // may still connect.
  const bool may_go_on = is_stream_open ? has_called_back_ : !has_greeted_;
  if (route_.is_local() || may_go_on) return;
  end_timer_.set(Clock::now() + kSettleLimit, [this] { end(); });
}

void AgentLink::end() {
  if (!is_ready_) {
    if (!has_greeted_ && start_again()) return;
    fail_to_start(explain_early_end(route_, carrier_status_.value_or(ExitStatus{}),
                                    shell_output() + (finished_ ? finished_->error : "")));
    return;
  }
  const std::string error = finished_ ? finished_->error : explain_loss();
  call_off();
  handlers_.on_end(error);
}

void AgentLink::fail_to_start(const StartFailure& failure) {
  call_off();
  handlers_.on_start_failure(failure);
}

std::string AgentLink::explain_loss() const {
  const std::string output = cite_output(shell_output());
  if (!carrier_status_ || carrier_status_->is_success()) {
    return fmt::format("its connection ended ({}){}", close_reason_, output);
  }
  return fmt::format("{} {}{}", route_.is_local() ? "it" : "it or its remote shell",
                     agent_status(*carrier_status_).describe(), output);
}

std::string AgentLink::shell_output() const {
  return (output_ ? output_->last_words() : "") + "\n" + (errors_ ? errors_->last_words() : "");
}

// Each step gets a little less than the time that is left, since its own error says more than our
// timeout.
Clock::duration AgentLink::time_for_a_step() const { return start_deadline_.remaining() / 10 * 9; }

}  // namespace hvd::launcher
