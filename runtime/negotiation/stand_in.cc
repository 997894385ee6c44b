#include "runtime/negotiation/stand_in.h"

#include <utility>

#include "backends/reduce/neutral.h"

namespace hvd {

StandIn::StandIn(std::string encoded, std::uint64_t sequence)
    : operation_{
          .description = decode_description(encoded), .sequence = sequence, .is_stand_in = true} {
  operation_.encoded = std::move(encoded);
  for (const TensorType& tensor : operation_.description.tensors) {
    if (!operation_.description.is_on_gpu) {
      operation_.buffers.push_back({.bytes = tensor.bytes()});
      continue;
    }
    std::vector<std::byte>& bytes = memory_.emplace_back(tensor.bytes());
    fill_neutral(bytes, tensor.type, operation_.description.op);
    operation_.buffers.push_back({bytes.data(), bytes.data(), bytes.size()});
  }
}

}  // namespace hvd
