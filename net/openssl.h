// What every user of OpenSSL needs: its start-up, its errors, and its type for bytes.
#pragma once

#include <string>
#include <string_view>

namespace hvd {

// Call it before any other function of OpenSSL. Only the first call does anything.
void start_openssl();

// Returns the reason for this thread's first OpenSSL error, and forgets all of them.
std::string take_openssl_error();

// Throws "OpenSSL cannot <action> (<reason>)", of kind kSystem, unless `has_succeeded`.
void require_of_openssl(bool has_succeeded, std::string_view action);

inline const unsigned char* bytes_of(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}
inline unsigned char* room_in(std::string& text) {
  return reinterpret_cast<unsigned char*>(text.data());
}

}  // namespace hvd
