#include "net/key_pair.h"

#include <fmt/format.h>
#include <openssl/ec.h>
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <openssl/x509.h>

#include <array>

#include "net/openssl.h"

namespace hvd {
namespace {

using KeyContext = std::unique_ptr<EVP_PKEY_CTX, void (*)(EVP_PKEY_CTX*)>;

std::string encode_public_key(EVP_PKEY* key) {
  unsigned char* bytes = nullptr;
  const int size = ::i2d_PUBKEY(key, &bytes);
  require_of_openssl(size > 0, "encode a public key");
  std::string encoded(bytes, bytes + size);
  OPENSSL_free(bytes);
  return encoded;
}

}  // namespace

KeyPair::KeyPair(EVP_PKEY* key) : key_(key, ::EVP_PKEY_free) {}

// A host in FIPS mode has P-256 too.
KeyPair KeyPair::generate() {
  start_openssl();
  const KeyContext context(::EVP_PKEY_CTX_new_id(EVP_PKEY_EC, nullptr), ::EVP_PKEY_CTX_free);
  EVP_PKEY* key = nullptr;
  require_of_openssl(
      context && ::EVP_PKEY_keygen_init(context.get()) == 1 &&
          EVP_PKEY_CTX_set_ec_paramgen_curve_nid(context.get(), NID_X9_62_prime256v1) == 1 &&
          ::EVP_PKEY_keygen(context.get(), &key) == 1,
      "generate a key");
  return KeyPair(key);
}

std::string KeyPair::public_key() const { return encode_public_key(key_.get()); }

std::string KeyPair::fingerprint_of(EVP_PKEY* key) {
  const std::string encoded = encode_public_key(key);
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  require_of_openssl(::SHA256(bytes_of(encoded), encoded.size(), digest.data()) != nullptr,
                     "compute SHA-256");
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

Secret KeyPair::agree_with(std::string_view other_public_key) const {
  const unsigned char* start = bytes_of(other_public_key);
  const KeyPair other(::d2i_PUBKEY(nullptr, &start, std::ssize(other_public_key)));
  const KeyContext context(::EVP_PKEY_CTX_new(key_.get(), nullptr), ::EVP_PKEY_CTX_free);
  std::array<unsigned char, 32> shared{};
  std::size_t size = shared.size();
  require_of_openssl(other.key_ && context && ::EVP_PKEY_derive_init(context.get()) == 1 &&
                         ::EVP_PKEY_derive_set_peer(context.get(), other.key_.get()) == 1 &&
                         ::EVP_PKEY_derive(context.get(), shared.data(), &size) == 1,
                     "agree on a secret with another process's key");
  return Secret(fmt::format("{:02x}", fmt::join(shared, "")));
}

// Peers check only the key's fingerprint, so the certificate needs no name and no lifetime.
std::shared_ptr<X509> KeyPair::make_certificate() const {
  std::shared_ptr<X509> certificate(::X509_new(), ::X509_free);
  X509* const it = certificate.get();
  require_of_openssl(it != nullptr && ::X509_gmtime_adj(::X509_getm_notBefore(it), 0) != nullptr &&
                         ::X509_gmtime_adj(::X509_getm_notAfter(it), 0) != nullptr &&
                         ::X509_set_pubkey(it, key_.get()) == 1 &&
                         ::X509_sign(it, key_.get(), ::EVP_sha256()) > 0,
                     "make a certificate");
  return certificate;
}

}  // namespace hvd
