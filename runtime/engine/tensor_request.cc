#include "runtime/engine/tensor_request.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/gpu/gpu_use.h"

namespace hvd {
namespace {

Request::Terms terms_of(const Operation& operation) {
  const Description& own = operation.description;
  const Description tag{
      .scope = own.scope, .name = own.name, .kind = Collective::kReceive, .terms = own.terms};
  const Description format{.kind = Collective::kReceive, .tensors = own.tensors};
  const Buffers& buffers = operation.buffers.front();
  return {.is_send = own.kind == Collective::kSend,
          .peer = own.root,
          .envelope = {encode(tag), encode(format), buffers.bytes, operation.gpu != nullptr},
          .input = buffers.input,
          .output = buffers.output,
          .senders = operation.senders};
}

std::string show_tensor(const TensorType& tensor) {
  return fmt::format("{} [{}]", name_of(tensor.type), fmt::join(tensor.shape, ", "));
}

void copy_message(const BufferedMessage& message, const Operation& receive) {
  std::byte* output = receive.buffers.front().output;
  const std::size_t size = message.envelope.size;
  const auto* on_gpu = static_cast<const GpuMessage*>(message.on_device.get());
  Gpu* target = receive.gpu ? &receive.gpu->gpu() : nullptr;
  if (on_gpu != nullptr && &on_gpu->stream->gpu() != target) {
    const BufferedMessage on_host(message.envelope);
    on_gpu->stream->download(on_host.bytes.get(), on_gpu->bytes.get(), size);
    on_gpu->stream->drain();
    return copy_message(on_host, receive);
  }
  if (target == nullptr) {
    std::copy_n(message.bytes.get(), size, output);
    return;
  }
  const auto stream = on_gpu != nullptr ? on_gpu->stream : target->take_stream();
  std::make_shared<GpuLaunch>(target)->run(stream.get(), std::array{receive.gpu.get()}, [&] {
    if (on_gpu != nullptr) return stream->copy(output, on_gpu->bytes.get(), size);
    stream->upload(output, message.bytes.get(), size);
  });
}

}  // namespace

TensorRequest::TensorRequest(Operation& operation, int own_rank, Observer& observer)
    : Request(terms_of(operation)),
      operation_(&operation),
      own_rank_(own_rank),
      observer_(&observer) {}

void TensorRequest::note_sender(int peer) {
  operation_->description.root = peer;
  if (operation_->found_rank != nullptr) *operation_->found_rank = peer;
}

BufferedMessage TensorRequest::copy() const {
  BufferedMessage message(terms().envelope);
  if (!operation_->gpu) {
    std::copy_n(terms().input, message.envelope.size, message.bytes.get());
    return message;
  }
  Gpu& gpu = operation_->gpu->gpu();
  const auto stream = gpu.take_stream();
  std::make_shared<GpuLaunch>(&gpu)->run(stream.get(), std::array{operation_->gpu.get()}, [&] {
    stream->download(message.bytes.get(), terms().input, message.envelope.size);
  });
  stream->drain();
  return message;
}

void TensorRequest::deliver(const BufferedMessage& message) noexcept {
  try {
    if (fits(message.envelope)) return copy_message(message, *operation_);
    operation_->error = explain_mismatch(message.envelope);
  } catch (const std::exception& fault) {
    operation_->error.emplace(ErrorKind::kSystem, fault.what());
  }
}

Error TensorRequest::explain_mismatch(const Envelope& sent) const {
  const Description& wanted = operation_->description;
  const TensorType tensor = decode_description(sent.format).tensors.at(0);
  return {
      ErrorKind::kMismatch,
      fmt::format("Mismatched {} for {}: rank {} sent {}, but rank {} receives into {}. That "
                  "message is dropped",
                  tensor.type == wanted.tensors.front().type ? "RECV tensor shapes" : "data types",
                  wanted.name.empty() ? "an unnamed message" : operation_->label(), wanted.root,
                  show_tensor(tensor), own_rank_, show_tensor(wanted.tensors.front()))};
}

}  // namespace hvd
