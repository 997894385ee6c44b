#include "launcher/remote/call_back.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include "common/error.h"
#include "launcher/system/account.h"
#include "launcher/system/descriptors.h"
#include "rendezvous/endpoint.h"

namespace hvd::launcher {

CallBack::CallBack(EventLoop& loop, std::vector<std::string> addresses,
                   std::function<void(Descriptor)> on_call)
    : loop_(&loop),
      addresses_(std::move(addresses)),
      on_call_(std::move(on_call)),
      listener_(Endpoint::any().listen()),
      port_(Endpoint::of(listener_).port()) {}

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

void CallBack::expect(const Secret& secret) {
  if (gate_) return;
  gate_.emplace(loop_->context(), std::move(listener_), secret, Log(), on_call_);
}

std::vector<std::string> CallBack::agent_arguments() const {
  std::vector<std::string> arguments{fmt::format("{}", fmt::join(addresses_, ",")),
                                     std::to_string(port_)};
  if (!file_.empty()) arguments.push_back(file_);
  return arguments;
}

}  // namespace hvd::launcher
