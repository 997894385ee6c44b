#include "runtime/api/stack_printer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "common/descriptor.h"
#include "common/thread.h"

namespace hvd {
namespace {

constexpr std::size_t kMaxText = std::size_t{64} << 10;

std::string capture(StackPrinter::Print print) {
  const Descriptor file(::memfd_create("hvd-stacks", MFD_CLOEXEC));
  if (!file) return "";
  print(file.get());
  std::string text(kMaxText, '\0');
  text.resize(std::max<ssize_t>(::pread(file.get(), text.data(), text.size(), 0), 0));
  return text;
}

}  // namespace

void StackPrinter::set(Print print) {
  const std::scoped_lock lock(mutex_);
  print_ = print;
}

void StackPrinter::request(Answer answer) {
  const std::scoped_lock lock(mutex_);
  if (print_ == nullptr) return answer("");
  answers_.push_back(std::move(answer));
  if (answers_.size() > 1) return;
  try {
    start_thread("hvd-stacks", [self = shared_from_this(), print = print_] {
      self->run(print);
    }).detach();
  } catch (const std::system_error&) {
    answers_.clear();  // No thread could be started. The launcher times out by itself.
  }
}

void StackPrinter::run(Print print) {
  const std::string text = capture(print);
  const std::scoped_lock lock(mutex_);
  for (const Answer& answer : std::exchange(answers_, {})) answer(text);
}

}  // namespace hvd
