#include "net/secret.h"

#include <fmt/format.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>

#include "common/error.h"
#include "net/openssl.h"

namespace hvd {

Secret Secret::generate() { return Secret(random_text(64)); }

std::string Secret::sign(std::string_view message) const {
  start_openssl();
  std::string signature(kSignatureBytes, '\0');
  require_of_openssl(
      ::HMAC(::EVP_sha256(), text_.data(), static_cast<int>(text_.size()), bytes_of(message),
             message.size(), room_in(signature), nullptr) != nullptr,
      "compute HMAC-SHA-256");
  return signature;
}

Secret Secret::derive(std::string_view purpose) const {
  const std::string signature = sign(fmt::format("derive {}", purpose));
  return Secret(fmt::format("{:02x}", fmt::join(std::as_bytes(std::span(signature)), "")));
}

std::string Secret::mask(std::string_view text) const {
  const std::string key = sign("mask");
  const std::array<unsigned char, 16> counter{};
  const std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> cipher(::EVP_CIPHER_CTX_new(),
                                                                          ::EVP_CIPHER_CTX_free);
  std::string masked(text.size(), '\0');
  int size = static_cast<int>(text.size());
  require_of_openssl(
      cipher &&
          ::EVP_EncryptInit_ex(cipher.get(), ::EVP_aes_256_ctr(), nullptr, bytes_of(key),
                               counter.data()) == 1 &&
          ::EVP_EncryptUpdate(cipher.get(), room_in(masked), &size, bytes_of(text), size) == 1,
      "encrypt with AES");
  return masked;
}

std::string random_text(std::size_t length) {
  std::string text(length, '\0');
  // OpenSSL's generator is seeded from this call too, but takes milliseconds to start.
  constexpr std::size_t kMostAtOnce = 256;
  for (std::size_t done = 0; done < length; done += kMostAtOnce) {
    if (::getentropy(&text[done], std::min(kMostAtOnce, length - done)) != 0) {
      throw system_error("get random bytes");
    }
  }
  for (char& digit : text) digit = "0123456789abcdef"[digit & 0xf];
  return text;
}

}  // namespace hvd
