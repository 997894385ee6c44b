// The random secret that proves membership of a job.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace hvd {

class Secret {
 public:
  static constexpr std::size_t kSignatureBytes = 32;

  explicit Secret(std::string text) : text_(std::move(text)) {}
  static Secret generate();

  // Printable, for an environment variable. Never put it in arguments or logs.
  const std::string& text() const { return text_; }

  // HMAC-SHA-256.
  std::string sign(std::string_view message) const;
  // A printable secret for one purpose, which tells nothing about this one.
  Secret derive(std::string_view purpose) const;
  // Encrypts with AES-256-CTR, and decrypts what it has encrypted. Use a secret for one text only.
  std::string mask(std::string_view text) const;

 private:
  std::string text_;
};

// `length` unpredictable hexadecimal digits.
std::string random_text(std::size_t length);

}  // namespace hvd
