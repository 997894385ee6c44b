#include "runtime/point_to_point/receive_queue.h"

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

void copy_message(const BufferedMessage& buffered, const Operation& receive) {
  std::byte* output = receive.buffers.front().output;
  Gpu* target = receive.gpu ? &receive.gpu->gpu() : nullptr;
  if (buffered.stream && &buffered.stream->gpu() != target) {
    const BufferedMessage on_host(buffered.description);
    buffered.stream->download(on_host.bytes.get(), buffered.gpu_bytes.get(), buffered.size);
    buffered.stream->drain();
    return copy_message(on_host, receive);
  }
  if (target == nullptr) {
    std::copy_n(buffered.bytes.get(), buffered.size, output);
    return;
  }
  const auto stream = buffered.stream ? buffered.stream : target->take_stream();
  std::make_shared<GpuLaunch>(target)->run(stream.get(), std::array{receive.gpu.get()}, [&] {
    if (buffered.stream) return stream->copy(output, buffered.gpu_bytes.get(), buffered.size);
    stream->upload(output, buffered.bytes.get(), buffered.size);
  });
}

}  // namespace

BufferedMessage::BufferedMessage(Description sent, std::shared_ptr<GpuStream> on)
    : description(std::move(sent)), size(description.tensors.at(0).bytes()), stream(std::move(on)) {
  if (stream) {
    gpu_bytes = stream->allocate(size);
  } else {
    bytes = std::make_unique_for_overwrite<std::byte[]>(size);
  }
}

BufferedMessage BufferedMessage::copy_of(const Operation& send) {
  BufferedMessage buffered(send.description);
  const std::byte* input = send.buffers.front().input;
  if (!send.gpu) {
    std::copy_n(input, buffered.size, buffered.bytes.get());
    return buffered;
  }
  Gpu& gpu = send.gpu->gpu();
  const auto stream = gpu.take_stream();
  std::make_shared<GpuLaunch>(&gpu)->run(stream.get(), std::array{send.gpu.get()}, [&] {
    stream->download(buffered.bytes.get(), input, buffered.size);
  });
  stream->drain();
  return buffered;
}

Operation* ReceiveQueue::claim_receive(const Description& sent) {
  const auto found = std::ranges::find_if(receives_, [&](const Operation* receive) {
    return is_same_channel(receive->description, sent);
  });
  if (found == receives_.end()) return nullptr;
  Operation* receive = *found;
  receives_.erase(found);
  return receive;
}

std::optional<BufferedMessage> ReceiveQueue::claim_message(const Description& wanted) {
  const auto found = std::ranges::find_if(messages_, [&](const BufferedMessage& buffered) {
    return is_same_channel(buffered.description, wanted);
  });
  if (found == messages_.end()) return std::nullopt;
  BufferedMessage buffered = std::move(*found);
  messages_.erase(found);
  stored_bytes_ -= buffered.size;
  return buffered;
}

void ReceiveQueue::keep(BufferedMessage buffered) {
  stored_bytes_ += messages_.emplace_back(std::move(buffered)).size;
}

std::list<Operation*> ReceiveQueue::take_receives() { return std::exchange(receives_, {}); }

void ReceiveQueue::drop_messages() {
  messages_.clear();
  stored_bytes_ = 0;
}

bool fits(const Description& sent, const Operation& receive) {
  return sent.tensors == receive.description.tensors;
}

void deliver_message(const BufferedMessage& buffered, Operation& receive) {
  const Description& wanted = receive.description;
  if (fits(buffered.description, receive)) {
    try {
      copy_message(buffered, receive);
    } catch (const std::exception& fault) {
      receive.error.emplace(ErrorKind::kSystem, fault.what());
    }
    return;
  }
  const TensorType& sent = buffered.description.tensors.front();
  receive.error.emplace(
      ErrorKind::kMismatch,
      fmt::format("Mismatched {} for {}: rank {} sent {}, but rank {} receives into {}. That "
                  "message is dropped",
                  sent.type == wanted.tensors.front().type ? "RECV tensor shapes" : "data types",
                  wanted.name.empty() ? "an unnamed message" : receive.label(), wanted.root,
                  show(sent), buffered.description.root, show(wanted.tensors.front())));
}

}  // namespace hvd
