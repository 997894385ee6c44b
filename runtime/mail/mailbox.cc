#include "runtime/mail/mailbox.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/gpu/gpu_use.h"

namespace hvd {
namespace {

bool is_same_channel(const Description& a, const Description& b) {
  return a.terms == b.terms && a.scope == b.scope && a.name == b.name;
}

std::string show(const TensorType& tensor) {
  return fmt::format("{} [{}]", name_of(tensor.type), fmt::join(tensor.shape, ", "));
}

void copy_letter(const Letter& letter, const Operation& receive) {
  std::byte* output = receive.buffers.front().output;
  Gpu* target = receive.gpu ? &receive.gpu->gpu() : nullptr;
  if (letter.stream && &letter.stream->gpu() != target) {
    const Letter on_host(letter.description);
    letter.stream->download(on_host.bytes.get(), letter.gpu_bytes.get(), letter.size);
    letter.stream->drain();
    return copy_letter(on_host, receive);
  }
  if (target == nullptr) {
    std::copy_n(letter.bytes.get(), letter.size, output);
    return;
  }
  const auto stream = letter.stream ? letter.stream : target->take_stream();
  std::make_shared<GpuLaunch>(target)->run(stream.get(), std::array{receive.gpu.get()}, [&] {
    if (letter.stream) return stream->copy(output, letter.gpu_bytes.get(), letter.size);
    stream->upload(output, letter.bytes.get(), letter.size);
  });
}

}  // namespace

Letter::Letter(Description sent, std::shared_ptr<GpuStream> on)
    : description(std::move(sent)), size(description.tensors.at(0).bytes()), stream(std::move(on)) {
  if (stream) {
    gpu_bytes = stream->allocate(size);
  } else {
    bytes = std::make_unique_for_overwrite<std::byte[]>(size);
  }
}

Letter Letter::copy_of(const Operation& send) {
  Letter letter(send.description);
  const std::byte* input = send.buffers.front().input;
  if (!send.gpu) {
    std::copy_n(input, letter.size, letter.bytes.get());
    return letter;
  }
  Gpu& gpu = send.gpu->gpu();
  const auto stream = gpu.take_stream();
  std::make_shared<GpuLaunch>(&gpu)->run(stream.get(), std::array{send.gpu.get()}, [&] {
    stream->download(letter.bytes.get(), input, letter.size);
  });
  stream->drain();
  return letter;
}

Operation* Mailbox::claim_receive(const Description& sent) {
  const auto found = std::ranges::find_if(receives_, [&](const Operation* receive) {
    return is_same_channel(receive->description, sent);
  });
  if (found == receives_.end()) return nullptr;
  Operation* receive = *found;
  receives_.erase(found);
  return receive;
}

std::optional<Letter> Mailbox::claim_letter(const Description& wanted) {
  const auto found = std::ranges::find_if(
      letters_, [&](const Letter& letter) { return is_same_channel(letter.description, wanted); });
  if (found == letters_.end()) return std::nullopt;
  Letter letter = std::move(*found);
  letters_.erase(found);
  stored_bytes_ -= letter.size;
  return letter;
}

void Mailbox::keep(Letter letter) {
  stored_bytes_ += letters_.emplace_back(std::move(letter)).size;
}

std::list<Operation*> Mailbox::take_receives() { return std::exchange(receives_, {}); }

void Mailbox::drop_letters() {
  letters_.clear();
  stored_bytes_ = 0;
}

bool fits(const Description& sent, const Operation& receive) {
  return sent.tensors == receive.description.tensors;
}

void open_letter(const Letter& letter, Operation& receive) {
  const Description& wanted = receive.description;
  if (fits(letter.description, receive)) {
    try {
      copy_letter(letter, receive);
    } catch (const std::exception& fault) {
      receive.error.emplace(ErrorKind::kSystem, fault.what());
    }
    return;
  }
  const TensorType& sent = letter.description.tensors.front();
  receive.error.emplace(
      ErrorKind::kMismatch,
      fmt::format("Mismatched {} for {}: rank {} sent {}, but rank {} receives into {}. That "
                  "message is dropped",
                  sent.type == wanted.tensors.front().type ? "RECV tensor shapes" : "data types",
                  wanted.name.empty() ? "an unnamed message" : receive.label(), wanted.root,
                  show(sent), letter.description.root, show(wanted.tensors.front())));
}

}  // namespace hvd
