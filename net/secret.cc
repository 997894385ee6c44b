#include "net/secret.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <unistd.h>

#include <algorithm>

#include "common/error.h"

namespace hvd {
namespace {

unsigned char* bytes_of(std::string& text) { return reinterpret_cast<unsigned char*>(text.data()); }

}  // namespace

Secret Secret::generate() { return Secret(random_text(64)); }

std::string Secret::sign(std::string_view message) const {
  std::string signature(kSignatureBytes, '\0');
  if (::HMAC(::EVP_sha256(), text_.data(), static_cast<int>(text_.size()),
             reinterpret_cast<const unsigned char*>(message.data()), message.size(),
             bytes_of(signature), nullptr) == nullptr) {
    throw Error(ErrorKind::kSystem, "OpenSSL cannot compute HMAC-SHA-256");
  }
  return signature;
}

bool Secret::has_signed(std::string_view message, std::string_view signature) const {
  return signature.size() == kSignatureBytes &&
         ::CRYPTO_memcmp(sign(message).data(), signature.data(), kSignatureBytes) == 0;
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
