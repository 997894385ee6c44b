#include "runtime/mail/gpu_courier.h"

#include <algorithm>
#include <array>
#include <exception>

#include "common/record.h"
#include "common/scope_exit.h"

namespace hvd {
namespace courier {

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

}  // namespace courier

namespace {

using courier::Answer;
using courier::Confirmation;
using courier::Offer;

constexpr int kOwner = -1;  // No process set has this id.
constexpr int kSender = 0;
constexpr int kReceiver = 1;

// The peer waits for our next word, and meanwhile can neither launch anything else nor leave.
auto hang_up_on_throw(const Stream& stream) {
  return ScopeExit([&stream, before = std::uncaught_exceptions()] {
    if (std::uncaught_exceptions() > before) stream.break_off();
  });
}

// `use` is null for a letter.
void launch(Communicator& communicator, GpuUse* use, const Communicator::Calls& calls) {
  const auto mark_done = [&] {
    if (use != nullptr) use->set_done(use->gpu().record(use->gpu().stream()));
  };
  if (use != nullptr) use->await_input();
  try {
    communicator.launch(calls);
  } catch (...) {
    mark_done();
    throw;
  }
  mark_done();
}

}  // namespace

GpuCourier::GpuCourier(GpuContext& context, const Stream& stream, Promise promise)
    : context_(&context), stream_(&stream), promise_(std::move(promise)) {}

void GpuCourier::send(Operation& operation) {
  const auto guard = hang_up_on_throw(*stream_);
  Gpu& gpu = operation.gpu->gpu();
  stream_->write(encode(operation.description));
  stream_->write(encode_record(Offer{gpu.index(), profile_of(gpu)}));
  const auto answer = decode_record<Answer>(stream_->read_text());
  if (!answer.accepts) {
    const Letter letter = Letter::copy_of(operation);
    return stream_->write_bytes({letter.bytes.get(), letter.size});
  }

  const Registration promise = promise_();
  std::shared_ptr<Communicator>& communicator = communicators_[{gpu.index(), answer.device}];
  const nccl::UniqueId id = communicator ? nccl::UniqueId() : context_->make_id(gpu);
  LaunchOrder::Turn turn(context_->order());
  const std::uint64_t time = std::max(turn.proposal(), answer.proposal);
  stream_->write(
      encode_record(Confirmation{time, {id.bytes.data(), communicator ? 0 : id.bytes.size()}}));
  turn.await(time);
  if (!communicator) communicator = context_->connect(kOwner, gpu, id, kSender, 2);
  const Buffers& buffers = operation.buffers.front();
  launch(*communicator, operation.gpu.get(), [&](nccl::Comm comm, cuda::Stream stream) {
    return communicator->api().send(buffers.input, buffers.bytes, nccl::Type::kUint8, kReceiver,
                                    comm, stream);
  });
}

bool GpuCourier::receive(const Description& sent, Operation* receive,
                         std::optional<Letter>& letter) {
  const auto guard = hang_up_on_throw(*stream_);
  const auto offer = decode_record<Offer>(stream_->read_text());
  const std::size_t bytes = sent.tensors.at(0).bytes();
  Gpu* gpu = receive == nullptr ? context_->last_used() : nullptr;
  if (receive != nullptr && receive->gpu && fits(sent, *receive)) gpu = &receive->gpu->gpu();
  const bool is_connected = gpu != nullptr && communicators_.contains({offer.device, gpu->index()});
  if (gpu == nullptr || bytes == 0 ||
      (!is_connected &&
       !context_->find_objection(std::array{profile_of(*gpu), offer.profile}).empty())) {
    stream_->write(encode_record(Answer{}));
    return false;
  }

  std::byte* room = receive != nullptr ? receive->buffers.front().output
                                       : letter.emplace(sent, gpu).gpu_bytes.get();
  const Registration promise = promise_();
  LaunchOrder::Turn turn(context_->order());
  stream_->write(encode_record(Answer{true, gpu->index(), turn.proposal()}));
  const auto confirmation = decode_record<Confirmation>(stream_->read_text());
  turn.await(confirmation.turn);
  std::shared_ptr<Communicator>& communicator = communicators_[{offer.device, gpu->index()}];
  if (!communicator) {
    nccl::UniqueId id;
    confirmation.id.copy(id.bytes.data(), id.bytes.size());
    communicator = context_->connect(kOwner, *gpu, id, kReceiver, 2);
  }
  launch(*communicator, receive == nullptr ? nullptr : receive->gpu.get(),
         [&](nccl::Comm comm, cuda::Stream stream) {
           return communicator->api().receive(room, bytes, nccl::Type::kUint8, kSender, comm,
                                              stream);
         });
  return true;
}

const GpuProfile& GpuCourier::profile_of(Gpu& gpu) {
  const auto known = profiles_.find(gpu.index());
  if (known != profiles_.end()) return known->second;
  return profiles_[gpu.index()] = context_->profile_of(gpu);
}

}  // namespace hvd
