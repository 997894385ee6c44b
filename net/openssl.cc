#include "net/openssl.h"

#include <fmt/core.h>
#include <openssl/crypto.h>
#include <openssl/err.h>

#include "common/error.h"

namespace hvd {

// OpenSSL's exit handler stays off, since our threads may still use it while the process exits.
void start_openssl() {
  static const bool has_started = ::OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr) == 1;
  require_of_openssl(has_started, "start");
}

std::string take_openssl_error() {
  const char* reason = ::ERR_reason_error_string(::ERR_peek_error());
  ::ERR_clear_error();
  return reason != nullptr ? reason : "it gives no reason";
}

void require_of_openssl(bool has_succeeded, std::string_view action) {
  if (has_succeeded) return;
  throw Error(ErrorKind::kSystem,
              fmt::format("OpenSSL cannot {} ({})", action, take_openssl_error()));
}

}  // namespace hvd
