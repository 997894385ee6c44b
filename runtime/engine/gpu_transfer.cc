#include "runtime/engine/gpu_transfer.h"

#include <algorithm>
#include <array>
#include <exception>

#include "common/scope_exit.h"
#include "common/wire.h"
#include "runtime/engine/operation_queue.h"
#include "runtime/engine/tensor_request.h"

namespace hvd {
namespace gpu_transfer {

struct Offer {
  int device = 0;
  GpuProfile profile;
};
struct Answer {
  bool accepts = false;
  int device = 0;
  std::uint64_t proposal = 0;
};
struct Confirmation {
  std::uint64_t turn = 0;
  std::string id;
};
static auto fields_of(Offer& it) { return std::tie(it.device, it.profile); }
static auto fields_of(Answer& it) { return std::tie(it.accepts, it.device, it.proposal); }
static auto fields_of(Confirmation& it) { return std::tie(it.turn, it.id); }

}  // namespace gpu_transfer

namespace {

using gpu_transfer::Answer;
using gpu_transfer::Confirmation;
using gpu_transfer::Offer;

constexpr int kOwner = GpuWatchdog::kMessages;  // No process set has this id.
constexpr int kSender = 0;
constexpr int kReceiver = 1;

// Ends the pipe on an exception, since the peer waits for our next message and can neither
// launch nor leave.
auto hang_up_on_throw(Pipe& pipe) {
  return ScopeExit([&pipe, before = std::uncaught_exceptions()] {
    if (std::uncaught_exceptions() > before) pipe.break_off();
  });
}

}  // namespace

GpuTransfer::GpuTransfer(GpuContext& context, Pipe& pipe, int peer, Promise promise)
    : context_(&context), pipe_(&pipe), peer_(peer), promise_(std::move(promise)) {}

void GpuTransfer::send(Request& request) {
  Operation& operation = operation_of(request);
  const auto guard = hang_up_on_throw(*pipe_);
  Gpu& gpu = operation.gpu->gpu();
  pipe_->write(encode_record(Offer{gpu.index(), profile_of(gpu)}), {});
  if (const auto answer = decode_record<Answer>(pipe_->read_text()); answer.accepts) {
    const Registration promise = promise_();
    Link& link = link_for({gpu.index(), answer.device}, gpu);
    const nccl::UniqueId id = link.communicator ? nccl::UniqueId() : context_->make_id(gpu);
    LaunchOrder::Turn turn(context_->order(), kOwner);
    const std::uint64_t time = std::max(turn.proposal(), answer.proposal);
    pipe_->write(encode_record(Confirmation{
                     time, {id.bytes.data(), link.communicator ? 0 : id.bytes.size()}}),
                 {});
    if (turn.await(time)) {
      const Buffers& buffers = operation.buffers.front();
      return launch(link, id,
                    {.kind = NcclCall::Kind::kSend,
                     .input = buffers.input,
                     .count = buffers.bytes,
                     .peer = kReceiver},
                    to_wait(operation), operation.gpu.get());
    }
  }
  pipe_->write_bytes(request.copy().on_host());
}

bool GpuTransfer::receive(const Envelope& sent, Request* request,
                          std::optional<BufferedMessage>& buffered) {
  const auto guard = hang_up_on_throw(*pipe_);
  const auto offer = decode_record<Offer>(pipe_->read_text());
  const Operation* receive = request == nullptr ? nullptr : &operation_of(*request);
  const std::size_t bytes = sent.size;
  Gpu* gpu = receive == nullptr ? context_->last_used() : nullptr;
  if (receive != nullptr && receive->gpu && request->fits(sent)) gpu = &receive->gpu->gpu();
  const bool is_known = gpu != nullptr && links_.contains({offer.device, gpu->index()});
  if (gpu == nullptr || bytes == 0 ||
      (!is_known &&
       !context_->find_nccl_obstacle(std::array{profile_of(*gpu), offer.profile}).empty())) {
    pipe_->write(encode_record(Answer{}), {});
    return false;
  }

  Link& link = link_for({offer.device, gpu->index()}, *gpu);
  std::byte* room = request != nullptr ? request->terms().output : nullptr;
  if (request == nullptr) {
    auto on_gpu =
        std::make_shared<GpuMessage>(GpuMessage{link.stream, link.stream->allocate(bytes)});
    room = on_gpu->bytes.get();
    buffered.emplace(sent, std::move(on_gpu));
  }
  const Registration promise = promise_();
  LaunchOrder::Turn turn(context_->order(), kOwner);
  pipe_->write(encode_record(Answer{true, gpu->index(), turn.proposal()}), {});
  const auto confirmation = decode_record<Confirmation>(pipe_->read_text());
  if (!turn.await(confirmation.turn)) {
    buffered.reset();
    return false;
  }
  nccl::UniqueId id;
  confirmation.id.copy(id.bytes.data(), id.bytes.size());
  const Operation named{.description = decode_description(sent.tag)};
  launch(link, id,
         {.kind = NcclCall::Kind::kReceive, .output = room, .count = bytes, .peer = kSender},
         to_wait(named), receive == nullptr ? nullptr : receive->gpu.get());
  return true;
}

GpuTransfer::Link& GpuTransfer::link_for(Devices devices, Gpu& own) {
  Link& link = links_[devices];
  if (!link.stream) link.stream = own.take_stream();
  return link;
}

// `use` is null for a message that has no receive yet.
void GpuTransfer::launch(Link& link, const nccl::UniqueId& id, const NcclCall& call, Wait wait,
                         GpuUse* use) {
  wait.peer = peer_;
  wait.stage = Wait::Stage::kInNccl;
  context_->launch(
      kOwner, std::move(wait), link.stream.get(), {&use, use == nullptr ? 0U : 1U}, [&] {
        if (!link.communicator) {
          const int own_rank = call.peer == kSender ? kReceiver : kSender;
          link.communicator = context_->connect(kOwner, link.stream->gpu(), id, own_rank, 2);
        }
        link.communicator->launch({call}, link.stream->handle());
      });
}

const GpuProfile& GpuTransfer::profile_of(Gpu& gpu) {
  const auto known = profiles_.find(gpu.index());
  if (known != profiles_.end()) return known->second;
  return profiles_[gpu.index()] = context_->profile_of(gpu);
}

}  // namespace hvd
