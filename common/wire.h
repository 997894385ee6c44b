// The byte encoding of every message: variable-length numbers and counted strings.
#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

namespace hvd {

// Appends to a string that the caller owns.
class WireWriter {
 public:
  explicit WireWriter(std::string& bytes) : bytes_(&bytes) {}

  WireWriter& number(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes_->push_back(static_cast<char>(value | 0x80));
    bytes_->push_back(static_cast<char>(value));
    return *this;
  }
  WireWriter& real(double value);
  WireWriter& text(std::string_view value) {
    number(value.size());
    bytes_->append(value);
    return *this;
  }

 private:
  std::string* bytes_;
};

// Never reads past its input: anything malformed throws an Error of kind kProtocol.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  std::uint64_t number(std::uint64_t max = std::numeric_limits<std::uint64_t>::max());
  int integer(int max = std::numeric_limits<int>::max()) { return static_cast<int>(number(max)); }
  template <typename Enum>
  Enum choice(Enum last) {
    return static_cast<Enum>(number(static_cast<std::uint64_t>(last)));
  }
  // Reads the length of a list. Each item takes at least a byte, so a forged length is rejected.
  std::size_t count() { return number(rest_.size()); }
  double real();
  // The result points into the input.
  std::string_view text();

  std::string_view rest() const { return rest_; }
  bool at_end() const { return rest_.empty(); }
  void expect_end() const;

 private:
  std::string_view rest_;
};

// Encodes and decodes plain structs, given one function that lists their fields.
//
//   auto fields_of(Put& put) { return std::tie(put.key, put.value); }
//
// Fields may be non-negative integers, bools, strings, and vectors, variants or records of these.
// An enum may be one if it names its last value kLast.

namespace record_detail {

template <typename T, template <typename...> class Template>
inline constexpr bool kIs = false;
template <template <typename...> class Template, typename... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

template <typename T>
void write(WireWriter& writer, const T& value) {
  if constexpr (std::integral<T>) {
    writer.number(value);
  } else if constexpr (std::is_enum_v<T>) {
    writer.number(static_cast<std::uint64_t>(value));
  } else if constexpr (std::same_as<T, std::string>) {
    writer.text(value);
  } else if constexpr (kIs<T, std::vector>) {
    writer.number(value.size());
    for (const auto& item : value) write(writer, item);
  } else if constexpr (kIs<T, std::variant>) {
    writer.number(value.index());
    std::visit([&](const auto& chosen) { write(writer, chosen); }, value);
  } else if constexpr (!std::is_empty_v<T>) {
    // The fields are only read. The cast spares every record a const overload of fields_of.
    std::apply([&](const auto&... field) { (write(writer, field), ...); },
               fields_of(const_cast<T&>(value)));
  }
}

template <typename T>
void read(WireReader& reader, T& value) {
  if constexpr (std::integral<T>) {
    value = static_cast<T>(reader.number(std::numeric_limits<T>::max()));
  } else if constexpr (std::is_enum_v<T>) {
    value = reader.choice(T::kLast);
  } else if constexpr (std::same_as<T, std::string>) {
    value = reader.text();
  } else if constexpr (kIs<T, std::vector>) {
    for (std::size_t left = reader.count(); left > 0; --left) read(reader, value.emplace_back());
  } else if constexpr (kIs<T, std::variant>) {
    const std::size_t chosen = reader.number(std::variant_size_v<T> - 1);
    [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      ((kIndex == chosen ? read(reader, value.template emplace<kIndex>()) : void()), ...);
    }(std::make_index_sequence<std::variant_size_v<T>>());
  } else if constexpr (!std::is_empty_v<T>) {
    std::apply([&](auto&... field) { (read(reader, field), ...); }, fields_of(value));
  }
}

}  // namespace record_detail

template <typename T>
std::string encode_record(const T& value) {
  std::string bytes;
  WireWriter writer(bytes);
  record_detail::write(writer, value);
  return bytes;
}

// Throws an Error of kind kProtocol unless `bytes` hold exactly one T.
template <typename T>
T decode_record(std::string_view bytes) {
  T value{};
  WireReader reader(bytes);
  record_detail::read(reader, value);
  reader.expect_end();
  return value;
}

}  // namespace hvd
