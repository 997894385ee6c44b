#include "collectives.h"

#include <algorithm>

#include "reduce.h"

namespace simgpu {
namespace {

struct Operation {
  Signature signature;
  Range input;
  Range output;
  std::vector<Message> parts;  // What has arrived, by rank.
  bool is_done = false;
};

std::string describe(const Signature& call) {
  std::string words = text(name_of(call.kind), "(count ", call.count, ", type ", int(call.type));
  if (!call.is_collective()) return text(words, ", peer ", call.root, ")");
  return text(words, ", op ", int(call.op), ", root ", call.root, ", in a group of ",
              call.group_size, ")");
}

Operation resolve(const Call& call) {
  const Communicator& comm = *call.communicator;
  const Signature& signature = call.signature;
  const Kind kind = signature.kind;
  require(signature.root >= 0 && signature.root < comm.size, "there is no rank ", signature.root);
  require(signature.op >= nccl::Op::kSum && signature.op <= nccl::Op::kAverage, "there is no op ",
          int(signature.op));
  const std::size_t element = size_of(signature.type);
  require(signature.count < (std::uint64_t{1} << 48U), "a count of ", signature.count);
  const std::size_t bytes = signature.count * element;
  const bool is_root = signature.root == comm.rank;
  std::size_t input_bytes = kind == Kind::kReducescatter ? bytes * comm.size : bytes;
  std::size_t output_bytes = kind == Kind::kAllgather ? bytes * comm.size : bytes;
  if (kind == Kind::kRecv || (kind == Kind::kBroadcast && !is_root)) input_bytes = 0;
  if (kind == Kind::kSend || (kind == Kind::kReduce && !is_root)) output_bytes = 0;

  Operation operation{signature, device_range(call.input, input_bytes, comm.device, element),
                      device_range(call.output, output_bytes, comm.device, element)};
  const std::size_t own = comm.rank * bytes;
  const bool is_in_place = call.input + (kind == Kind::kReducescatter ? own : 0) ==
                           call.output + (kind == Kind::kAllgather ? own : 0);
  require(is_in_place || !operation.input.overlaps(operation.output),
          "the buffers overlap, but not as an operation in place has them");
  return operation;
}

class Launch {
 public:
  Launch(std::shared_ptr<Communicator> communicator, std::vector<Operation> operations)
      : comm_(std::move(communicator)),
        operations_(std::move(operations)),
        number_(comm_->launches_queued++) {}

  bool operator()() {
    if (comm_->is_closed) {
      for (const Operation& each : operations_) {
        std::fill_n(each.output.data(), each.output.size, kGarbage);
      }
    } else if (!advance()) {
      return false;
    }
    ++comm_->launches_finished;
    return true;
  }

  // An aborted kernel stops waiting, and passes on whatever its buffers hold. Its peers then finish
  // with a wrong result and no error.
  void send_garbage() {
    for (const Operation& each : operations_) {
      announce(each, Bytes(each.input.size, kGarbage).data());
    }
  }

 private:
  static constexpr std::byte kGarbage{0x6b};

  bool advance() {
    if (comm_->launches_finished != number_ || comm_->error != nccl::Result::kSuccess) return false;
    if (option("kernels_hang") != 0) return false;
    if (!start_) {
      if (comm_->unstarted_launches.empty()) return false;  // It is being aborted.
      comm_->unstarted_launches.pop_front();
      start_ = now();
      for (const Operation& each : operations_) announce(each, each.input.data());
    }
    // Nothing arrives during this loop, so a later call cannot take an earlier one's message.
    const Operation* blocked = nullptr;
    for (Operation& operation : operations_) {
      operation.is_done = operation.is_done || collect(operation);
      if (comm_->error != nccl::Result::kSuccess) return false;
      if (!operation.is_done && blocked == nullptr) blocked = &operation;
    }
    if (blocked == nullptr) return comm_->has_sent_all();
    if (!comm_->has_lost_a_peer() && has_outlasted_watchdog(*start_)) {
      give_up(text("rank ", comm_->rank, " hangs in ", describe(blocked->signature),
                   ", though its peers live: they never call it, or launch in another order"));
    }
    return false;
  }

  void announce(const Operation& operation, const std::byte* input) {
    const Signature& call = operation.signature;
    const std::size_t bytes = operation.input.size;
    if (!call.is_collective()) return comm_->post(call.root, call, input, bytes);
    for (int peer = 0; peer < comm_->size; ++peer) {
      if (call.kind == Kind::kReducescatter) {
        const std::size_t share = operation.output.size;
        comm_->post(peer, call, input + (peer * share), share);
      } else {
        const bool is_wanted = call.kind != Kind::kReduce || peer == call.root;
        comm_->post(peer, call, input, is_wanted ? bytes : 0);
      }
    }
  }

  bool collect(Operation& operation) {
    const Signature& call = operation.signature;
    Signature expected = call;
    if (!call.is_collective()) {
      expected.kind = call.kind == Kind::kSend ? Kind::kRecv : Kind::kSend;
      expected.root = comm_->rank;
    }
    std::vector<Message>& parts = operation.parts;
    while (std::ssize(parts) < (call.is_collective() ? comm_->size : 1)) {
      const int peer = call.is_collective() ? static_cast<int>(parts.size()) : call.root;
      std::optional<Message> message = comm_->take(peer, expected.kind);
      if (!message) return false;
      if (message->signature != expected) {
        give_up(text("ranks disagree: rank ", comm_->rank, " calls ", describe(call), ", but rank ",
                     peer, " calls ", describe(message->signature)));
        return false;
      }
      parts.push_back(std::move(*message));
    }
    std::byte* to = operation.output.data();
    if (call.kind <= Kind::kReducescatter) {
      reduce(parts, to);
    } else {
      for (const Message& part : parts) to = std::ranges::copy(part.payload, to).out;
    }
    parts.clear();
    return true;
  }

  void give_up(const std::string& violation) {
    report(violation);
    comm_->fail(kInvalidUsage, violation);
  }

  std::shared_ptr<Communicator> comm_;
  std::vector<Operation> operations_;
  std::uint64_t number_;
  std::optional<Time> start_;
};

}  // namespace

std::string_view name_of(Kind kind) {
  constexpr std::array kNames{"ncclAllReduce", "ncclReduce", "ncclReduceScatter", "ncclAllGather",
                              "ncclBroadcast", "ncclSend",   "ncclRecv"};
  return kNames.at(static_cast<std::size_t>(kind));
}

void check_call(const Call& call) { resolve(call); }

void launch_group(const std::vector<Call>& calls) {
  Stream& stream = *calls[0].stream;
  const std::shared_ptr<Communicator>& comm = calls[0].communicator;
  const auto group_size =
      std::ranges::count_if(calls, [](const Call& call) { return call.signature.is_collective(); });
  std::vector<Operation> operations;
  int unmatched_with_self = 0;
  for (const Call& call : calls) {
    require(call.stream == &stream, "a group on several streams is not simulated");
    Operation next = resolve(call);
    if (call.signature.is_collective()) {
      next.signature.group_size = group_size;
    } else if (call.signature.root == comm->rank) {
      unmatched_with_self += call.signature.kind == Kind::kSend ? 1 : -1;
    }
    for (const Operation& other : operations) {
      require(!next.output.overlaps(other.output) && !next.output.overlaps(other.input) &&
                  !next.input.overlaps(other.output),
              "the buffers of two calls in one group overlap");
    }
    operations.push_back(std::move(next));
  }
  require(unmatched_with_self == 0, "a rank's send to itself needs its receive in the same group");

  const auto launch = std::make_shared<Launch>(comm, operations);
  comm->unstarted_launches.emplace_back([launch] { launch->send_garbage(); });
  enqueue(stream, [launch] { return (*launch)(); });
  comm->last_steps[&stream] = stream.clock.at(stream.id);
  ++counter("nccl_launches");
  for (const Operation& operation : operations) {
    note_read(stream, operation.input, name_of(operation.signature.kind));
    note_write(stream, operation.output, name_of(operation.signature.kind));
  }
}

}  // namespace simgpu
