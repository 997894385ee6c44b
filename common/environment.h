// Environment variables as a value, with readers whose errors name the variable.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hvd {

class Environment {
 public:
  using Variables = std::map<std::string, std::string, std::less<>>;

  Environment() = default;
  explicit Environment(Variables variables) : variables_(std::move(variables)) {}

  // A snapshot of this process's variables.
  static Environment current();

  const Variables& variables() const { return variables_; }
  void set(std::string_view name, std::string value);
  void unset(std::string_view name);

  // The readers treat an empty value as unset, as job scripts do.
  std::optional<std::string> text(std::string_view name) const;
  std::optional<std::int64_t> integer(std::string_view name, std::int64_t min,
                                      std::int64_t max) const;
  // 1/0, true/false, on/off or yes/no, in any case.
  std::optional<bool> toggle(std::string_view name) const;

 private:
  Variables variables_;
};

// ASCII only, whatever the locale.
std::string to_lower(std::string_view text);

// The items of "a, b,,c", without blanks or empty ones.
std::vector<std::string> split_list(std::string_view list);

// A whole decimal number, with optional blanks around it.
std::optional<std::int64_t> parse_integer(std::string_view text);

}  // namespace hvd
