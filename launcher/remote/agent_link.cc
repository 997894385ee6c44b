#include "launcher/remote/agent_link.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <iterator>
#include <random>
#include <utility>

#include "common/error.h"
#include "launcher/system/account.h"
#include "launcher/system/descriptors.h"
#include "net/endpoint.h"

namespace hvd::launcher {

CallBack::CallBack(EventLoop& loop, std::vector<std::string> addresses,
                   EncryptedConnectionHandler on_call)
    : loop_(&loop),
      addresses_(std::move(addresses)),
      on_call_(std::move(on_call)),
      socket_(Endpoint::any().listen()),
      port_(Endpoint::of(socket_).port()) {}

CallBack::~CallBack() {
  if (!file_.empty()) ::unlink(file_.c_str());
}

void CallBack::leave_secret_in_file() {
  const Secret secret = Secret::generate();
  const std::string path = fmt::format("{}/.horovod-call-{}", own_account().home, random_text(16));
  const Descriptor file =
      Descriptor::checked(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600),
                          "create " + path + " for an agent that PBS starts");
  file_ = path;
  if (const int code = write_all(file.get(), secret.text()))
    throw system_error("write " + path, code);
  expect(secret);
}

void CallBack::expect(const Credentials& credentials) {
  if (listener_) return;
  listener_.emplace(loop_->context(), std::move(socket_), credentials, Log(), on_call_);
}

std::vector<std::string> CallBack::agent_arguments() const {
  std::vector<std::string> arguments{fmt::format("{}", fmt::join(addresses_, ",")),
                                     std::to_string(port_)};
  if (!file_.empty()) arguments.push_back(file_);
  return arguments;
}

namespace {

// Enough for ssh's longest error, which is about a changed host key.
constexpr std::size_t kKeptBytes = 1024;

void keep_end_of(std::string& text) {
  if (text.size() > kKeptBytes) text.erase(0, text.size() - kKeptBytes);
}

}  // namespace

ShellOutput::ShellOutput(EventLoop& loop, Descriptor stream, Handlers handlers)
    : stream_(loop, std::move(stream)), handlers_(std::move(handlers)) {
  stream_.when_readable([this] { on_readable(); });
}

std::string ShellOutput::last_output() {
  read_some();
  return lines_ + unfinished_line_;
}

Descriptor ShellOutput::duplicate_stream() const {
  return Descriptor::checked(::fcntl(stream_.fd(), F_DUPFD_CLOEXEC, 0), "connect to an agent");
}

void ShellOutput::on_readable() {
  const std::optional<Hello> hello = read_some();
  if (!has_ended_) stream_.when_readable([this] { on_readable(); });
  const Handlers handlers = handlers_;
  if (hello && handlers.on_hello) {
    handlers.on_hello(*hello);
  } else if (has_ended_ && handlers.on_end) {
    handlers.on_end();
  }
}

std::optional<Hello> ShellOutput::read_some() {
  std::array<char, kChunkBytes> bytes;
  const ssize_t count = ::read(stream_.fd(), bytes.data(), bytes.size());
  if (count == 0 || (count < 0 && errno != EAGAIN)) has_ended_ = true;
  std::optional<Hello> hello;
  for (const char byte : std::string_view(bytes.data(), count > 0 ? count : 0)) {
    unfinished_line_ += byte;
    if (byte != '\n') continue;
    const std::string line = std::exchange(unfinished_line_, {});
    if (auto found = parse_hello(line)) {
      hello = std::move(found);
    } else {
      lines_ += line;
    }
  }
  keep_end_of(lines_);
  keep_end_of(unfinished_line_);
  return hello;
}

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
  // If the scheduler's remote shell hangs, SSH has the other half of the time.
  const auto for_ssh =
      route_.falls_back_to_ssh ? start_deadline_.remaining() / 2 : Clock::duration();
  start_timer_.set(start_deadline_.time() - for_ssh, [this] { on_start_timeout(); });
  start();
}

void AgentLink::cancel() {
  has_ended_ = true;
  disconnect();
}

void AgentLink::disconnect() {
  start_timer_.cancel();
  end_timer_.cancel();
  channel_.reset();
  output_.reset();
  replaced_output_.reset();
  errors_.reset();
  call_back_.reset();
  process_.reset();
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
  if (process_) process_->check_process();
}

void AgentLink::start() {
  auto [ours, agents_end] = open_socket_pair();
  AgentProcess::Ends theirs{.stream = std::move(agents_end)};
  if (!route_.is_local()) {
    Pipe errors = Pipe::open();
    errors_ = std::make_unique<ShellOutput>(*loop_, std::move(errors.reader));
    theirs.errors = std::move(errors.writer);
  }
  AgentProcess::Request request{.route = route_,
                                .deadline = Deadline::after(time_for_a_step()),
                                .descriptor_limit = settings_.descriptor_limit};
  if (route_.transport == Transport::kSrun || route_.transport == Transport::kShell) {
    request.agent_arguments = {keys_.emplace(KeyPair::generate()).fingerprint()};
  }
  if (route_.transport == Transport::kShell) {
    call_back_.emplace(*loop_, settings_.addresses,
                       [this](EncryptedSocket connection) { on_call(std::move(connection)); });
    try {
      if (route_.is_mute) call_back_->leave_secret_in_file();
    } catch (const Error& error) {
      if (!route_.falls_back_to_ssh) throw;
      const StartFailure failure{.cause = error.what()};
      return end_timer_.set(Clock::now(), [this, failure] { fall_back_to_ssh(failure); });
    }
    std::ranges::copy(call_back_->agent_arguments(), std::back_inserter(request.agent_arguments));
    write_all(ours.get(), kStdinProbe);
  }
  output_ = std::make_unique<ShellOutput>(
      *loop_, std::move(ours),
      ShellOutput::Handlers{.on_hello = [this](const Hello& hello) { on_hello(hello); },
                            .on_end = [this] { end_when_settled(); }});
  process_.emplace(
      *loop_, std::move(request), std::move(theirs),
      AgentProcess::Handlers{
          .on_note = handlers_.on_note,
          .on_exit = [this](const ExitStatus& status) { on_process_exit(status); },
          .on_failure = [this](const StartFailure& failure) { fail_to_start(failure); }});
}

bool AgentLink::start_again() {
  if (!process_status_) return false;
  std::chrono::milliseconds pause{};
  if (!reword_refused_gpu_request(route_, shell_output())) {
    if (!was_turned_away(route_, *process_status_, shell_output(), retries_)) return false;
    pause =
        std::chrono::milliseconds(std::random_device()() % (kFirstRetryMilliseconds << retries_));
    if (retries_++ == kMaxRetries || pause >= time_for_a_step()) return false;
    handlers_.on_note("sshd turned us away, or did not answer; trying again");
  }
  process_status_.reset();
  output_.reset();
  end_timer_.set(Clock::now() + pause, [this] { start(); });
  return true;
}

void AgentLink::on_hello(const Hello& hello) {
  if (has_called_back_ || !check_version(hello)) return;
  std::optional<Tls> tls;
  if (keys_) {
    const PinnedKeys keys{*keys_, hello.fingerprint};
    if (hello.calls_back && call_back_) return call_back_->expect(keys);
    tls.emplace(Tls::Role::kClient, keys);
  }
  open_channel(output_->duplicate_stream(), std::move(tls));
  output_.reset();
  send_connect();
}

void AgentLink::on_call(EncryptedSocket connection) {
  has_called_back_ = true;
  end_timer_.cancel();  // A remote shell that detaches has exited already.
  handlers_.on_note("the remote shell relays no input, so the agent has called back");
  replaced_output_ = std::move(output_);  // Closing it could end the remote shell.
  open_channel(std::move(connection.socket), std::move(connection.tls));
}

bool AgentLink::check_version(const Hello& hello) {
  if (hello.version == agent_version()) return true;
  fail_to_start(explain_other_version(hello.version, agent_version()));
  return false;
}

void AgentLink::open_channel(Descriptor stream, std::optional<Tls> tls) {
  call_back_.reset();
  channel_ = std::make_unique<Channel>(
      loop_->context(), std::move(stream), Descriptor(), std::move(tls), kMaxAgentFrame,
      Channel::Handlers{.on_frame = [this](std::string_view frame) { on_frame(frame); },
                        .on_close = [this](const std::string& why) { on_close(why); }});
}

void AgentLink::send_connect() {
  has_greeted_ = true;
  const auto limit = std::chrono::ceil<std::chrono::milliseconds>(time_for_a_step());
  channel_->send(
      encode(order::Connect{settings_.addresses, settings_.port, settings_.secret,
                            static_cast<std::uint64_t>(limit.count()), route_.is_local(),
                            settings_.host, static_cast<int>(settings_.silence_limit.count()),
                            Environment::current().text(variables::kPortRange).value_or("")}));
}

void AgentLink::on_frame(std::string_view frame) {
  if (!has_greeted_) {  // The first frame of an agent that has called back is its greeting.
    if (check_version(parse_hello(frame).value_or(Hello{}))) send_connect();
    return;
  }
  const Report report = decode_report(frame);
  if (const auto* ready = std::get_if<report::Ready>(&report)) {
    on_ready(*ready);
  } else if (const auto* finished = std::get_if<report::Finished>(&report)) {
    finished_ = *finished;
    if (route_.is_local()) return on_close("");
    channel_->send(encode(order::Goodbye{}));
    end_timer_.set(Clock::now() + kSettleLimit, [this] { end(); });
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

void AgentLink::on_process_exit(const ExitStatus& status) {
  process_status_ = status;
  end_when_settled();
}

void AgentLink::on_start_timeout() {
  if (has_greeted_ && route_.falls_back_to_ssh) {
    route_.falls_back_to_ssh = false;  // The remote shell works, so its agent gets all the time.
    start_timer_.set(start_deadline_.time(), [this] { on_start_timeout(); });
  } else if (has_greeted_) {
    fail_to_start(explain_unreachable_launcher(fmt::format("no answer from {}, port {}, in time",
                                                           fmt::join(settings_.addresses, ", "),
                                                           settings_.port)));
  } else {
    const auto waited = settings_.start_limit / (route_.falls_back_to_ssh ? 2 : 1);
    fail_to_start(explain_silence(route_, waited, shell_output()));
  }
}

// Waits for both the end of the stream, which has the agent's last output, and the exit status of
// its process.
void AgentLink::end_when_settled() {
  const bool is_stream_open = channel_ || (output_ && !output_->has_ended());
  if (!is_stream_open && process_status_) {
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
    fail_to_start(explain_early_end(route_, process_status_.value_or(ExitStatus{}),
                                    shell_output() + (finished_ ? finished_->error : "")));
    return;
  }
  const std::string error = finished_ ? finished_->error : explain_loss();
  cancel();
  handlers_.on_end(error);
}

void AgentLink::fail_to_start(const StartFailure& failure) {
  if (route_.falls_back_to_ssh && !has_greeted_) return fall_back_to_ssh(failure);
  cancel();
  handlers_.on_start_failure(failure);
}

void AgentLink::fall_back_to_ssh(const StartFailure& failure) {
  disconnect();
  handlers_.on_fallback(fmt::format(
      "'{}' failed: {}. Going on with SSH, whose processes the scheduler may not count or limit. "
      "To use SSH at once, pass --rsh ssh",
      route_.remote.shell, failure.cause));
  route_ = {.transport = Transport::kSsh, .host = route_.host, .remote = route_.remote};
  keys_.reset();
  process_status_.reset();
  has_called_back_ = false;
  start_timer_.set(start_deadline_.time(), [this] { on_start_timeout(); });
  end_timer_.set(Clock::now(), [this] { start(); });
}

std::string AgentLink::explain_loss() const {
  const std::string output = cite_output(shell_output());
  if (!process_status_ || process_status_->is_success()) {
    return fmt::format("its connection ended ({}){}", close_reason_, output);
  }
  return fmt::format("{} {}{}", route_.is_local() ? "it" : "it or its remote shell",
                     agent_status(*process_status_).describe(), output);
}

std::string AgentLink::shell_output() const {
  return (output_ ? output_->last_output() : "") + "\n" + (errors_ ? errors_->last_output() : "");
}

// Each step gets a little less than the time that is left, since its own error says more than our
// timeout.
Clock::duration AgentLink::time_for_a_step() const { return start_deadline_.remaining() / 10 * 9; }

}  // namespace hvd::launcher
