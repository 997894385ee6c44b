// Helpers for the backends' implementations of rounds.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "common/wire.h"

namespace hvd {

// Up to this size, it is cheaper for every rank to sum everything than to take a second step.
inline constexpr std::size_t kMaxCargo = 4096;

inline const std::byte* bytes_of(std::string_view text) {
  return reinterpret_cast<const std::byte*>(text.data());
}

inline std::byte* writable_bytes_of(std::string& text) {
  return reinterpret_cast<std::byte*>(text.data());
}

// An inline payload and a negotiation message, encoded as one string.
struct Shipment {
  static Shipment read(std::string_view bytes) {
    WireReader reader(bytes);
    const std::string_view cargo = reader.text();
    return {cargo, reader.rest()};
  }
  void append_to(std::string& bytes) const {
    WireWriter(bytes).text(cargo);
    bytes += message;
  }

  std::string_view cargo;
  std::string_view message;
};

}  // namespace hvd
