#include "runtime/negotiation/operation.h"

#include <fmt/core.h>

#include <array>
#include <limits>
#include <numeric>
#include <utility>

#include "common/printable.h"
#include "common/wire.h"

namespace hvd {

std::string_view name_of(Collective kind) {
  constexpr std::array kNames{"ALLREDUCE", "ALLGATHER", "BROADCAST", "ALLTOALL", "REDUCESCATTER",
                              "BARRIER",   "JOIN",      "AGREEMENT", "SEND",     "RECV"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::size_t TensorType::bytes() const {
  return std::accumulate(shape.begin(), shape.end(), size_of(type), std::multiplies<>());
}

std::string encode(const Description& description) {
  std::string bytes;
  encode(description, bytes);
  return bytes;
}

void encode(const Description& description, std::string& bytes) {
  constexpr std::size_t kUsualBytesBesidesName = 32;
  bytes.clear();
  bytes.reserve(description.scope.size() + description.name.size() + kUsualBytesBesidesName);
  WireWriter writer(bytes);
  writer.text(description.scope).text(description.name);
  writer.number(static_cast<std::uint64_t>(description.kind));
  writer.number(static_cast<std::uint64_t>(description.op));
  writer.real(description.prescale).real(description.postscale).number(description.root);
  writer.number(description.is_on_gpu ? 1 : 0);
  writer.text(description.terms).number(description.tensors.size());
  for (const TensorType& tensor : description.tensors) {
    writer.number(static_cast<std::uint64_t>(tensor.type)).number(tensor.shape.size());
    bool is_free = has_free_rows(description.kind);
    for (const std::int64_t extent : tensor.shape) {
      writer.number(std::exchange(is_free, false) ? 0 : extent);
    }
  }
}

Description decode_description(std::string_view encoded) {
  WireReader reader(encoded);
  Description description;
  description.scope = reader.text();
  description.name = reader.text();
  description.kind = reader.choice(Collective::kReceive);
  description.op = reader.choice(ReduceOp::kAdasum);
  description.prescale = reader.real();
  description.postscale = reader.real();
  description.root = reader.integer();
  description.is_on_gpu = reader.number(1) != 0;
  description.terms = reader.text();
  description.tensors.resize(reader.count());
  for (TensorType& tensor : description.tensors) {
    tensor.type = reader.choice(DataType::kComplex128);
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

Collective kind_in(std::string_view encoded) {
  return WireReader(encoded.substr(full_name_in(encoded).size())).choice(Collective::kReceive);
}

std::string label_of(const Description& description, std::uint64_t sequence) {
  if (description.name.empty()) return fmt::format("unnamed operation {}", sequence);
  if (description.scope.empty()) return fmt::format("'{}'", printable(description.name));
  return fmt::format("'{}.{}'", printable(description.scope), printable(description.name));
}

}  // namespace hvd
