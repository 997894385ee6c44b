// A one-time key pair, for processes that do not share a secret yet.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "net/secret.h"

struct evp_pkey_st;
struct x509_st;

namespace hvd {

// The private key never leaves its process. Copies share the key.
class KeyPair {
 public:
  static KeyPair generate();

  // These two may be shown to anybody. The first is binary, and the second is printable.
  std::string public_key() const;
  std::string fingerprint() const { return fingerprint_of(key_.get()); }
  static std::string fingerprint_of(evp_pkey_st* key);

  // Diffie-Hellman: the owner of the other key gets the same secret from our public key.
  Secret agree_with(std::string_view other_public_key) const;

  // TLS carries a public key only in a certificate, so this wraps it in a self-signed one.
  std::shared_ptr<x509_st> make_certificate() const;
  evp_pkey_st* native_handle() const { return key_.get(); }

 private:
  explicit KeyPair(evp_pkey_st* key);

  std::shared_ptr<evp_pkey_st> key_;
};

}  // namespace hvd
