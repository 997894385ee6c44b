#include "runtime/description.h"

#include <fmt/core.h>

#include <array>
#include <limits>
#include <utility>

#include "common/wire.h"

namespace hvd {

std::string_view name_of(Collective kind) {
  constexpr std::array<std::string_view, 6> kNames{"ALLREDUCE", "ALLGATHER",     "BROADCAST",
                                                   "ALLTOALL",  "REDUCESCATTER", "BARRIER"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string encode(const Description& description) {
  constexpr std::size_t kUsualBytesBesidesName = 30;
  std::string bytes;
  bytes.reserve(description.scope.size() + description.name.size() + kUsualBytesBesidesName);
  WireWriter writer(bytes);
  writer.text(description.scope).text(description.name);
  writer.number(static_cast<std::uint64_t>(description.kind));
  writer.number(static_cast<std::uint64_t>(description.op));
  writer.real(description.prescale).real(description.postscale).number(description.root);
  writer.number(description.tensors.size());
  for (const TensorType& tensor : description.tensors) {
    writer.number(static_cast<std::uint64_t>(tensor.type)).number(tensor.shape.size());
    bool is_free = has_free_rows(description.kind);
    for (const std::int64_t extent : tensor.shape) {
      writer.number(std::exchange(is_free, false) ? 0 : extent);
    }
  }
  return bytes;
}

Description decode_description(std::string_view encoded) {
  WireReader reader(encoded);
  Description description;
  description.scope = reader.text();
  description.name = reader.text();
  description.kind = reader.choice(Collective::kBarrier);
  description.op = reader.choice(ReduceOp::kProduct);
  description.prescale = reader.real();
  description.postscale = reader.real();
  description.root = reader.integer();
  description.tensors.resize(reader.count());
  for (TensorType& tensor : description.tensors) {
    tensor.type = reader.choice(DataType::kFloat64);
    tensor.shape.resize(reader.count());
    for (std::int64_t& extent : tensor.shape) {
      extent = static_cast<std::int64_t>(reader.number(std::numeric_limits<std::int64_t>::max()));
    }
  }
  reader.expect_end();
  return description;
}

std::string_view full_name_in(std::string_view encoded) {
  WireReader reader(encoded);
  reader.text();
  reader.text();
  return encoded.substr(0, encoded.size() - reader.rest().size());
}

std::string label_of(const Description& description, std::uint64_t sequence) {
  if (description.name.empty()) return fmt::format("unnamed operation {}", sequence);
  if (description.scope.empty()) return fmt::format("'{}'", description.name);
  return fmt::format("'{}.{}'", description.scope, description.name);
}

}  // namespace hvd
