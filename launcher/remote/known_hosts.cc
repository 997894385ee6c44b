#include "launcher/remote/known_hosts.h"

#include <fmt/core.h>
#include <fnmatch.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>

#include <sstream>

#include "common/environment.h"

namespace hvd::launcher {
namespace {

constexpr std::string_view kHashMark = "|1|";

const unsigned char* bytes_of(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}
unsigned char* room_in(std::string& text) { return reinterpret_cast<unsigned char*>(text.data()); }

std::string to_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4 + 1, '\0');
  text.resize(::EVP_EncodeBlock(room_in(text), bytes_of(bytes), static_cast<int>(bytes.size())));
  return text;
}

// Empty if it is not Base64.
std::string from_base64(std::string_view text) {
  std::string bytes(text.size(), '\0');
  const int size = ::EVP_DecodeBlock(room_in(bytes), bytes_of(text), static_cast<int>(text.size()));
  const int padding = text.ends_with("==") ? 2 : static_cast<int>(text.ends_with('='));
  bytes.resize(size > padding ? size - padding : 0);
  return bytes;
}

std::string hashed_name(std::string_view name, std::string_view salt) {
  std::string digest(SHA_DIGEST_LENGTH, '\0');
  ::HMAC(::EVP_sha1(), salt.data(), static_cast<int>(salt.size()), bytes_of(name), name.size(),
         room_in(digest), nullptr);
  return fmt::format("{}{}|{}", kHashMark, to_base64(salt), to_base64(digest));
}

// Only * and ? are wildcards. The brackets of "[host]:port" are literal.
bool matches(std::string_view pattern, const std::string& name) {
  std::string escaped;
  for (const char letter : to_lower(pattern)) {
    if (letter == '[' || letter == '\\') escaped += '\\';
    escaped += letter;
  }
  return ::fnmatch(escaped.c_str(), name.c_str(), 0) == 0;
}

std::string key_type(std::string_view key) {
  // The key starts with a 32-bit big-endian length. No type has 256 bytes, so its last byte
  // suffices.
  if (key.size() < 4) return {};
  return std::string(key.substr(4, static_cast<unsigned char>(key[3])));
}

// Parses "TYPE BASE64". The result is empty if that is no key.
std::string parse_public_key(std::string_view line) {
  std::istringstream words{std::string(line)};
  std::string type;
  std::string encoded;
  words >> type >> encoded;
  const std::string key = from_base64(encoded);
  return key_type(key) == type ? key : "";
}

}  // namespace

KnownHost::KnownHost(std::string_view name) : name_(to_lower(name)) {}

void KnownHost::read(std::string_view text, std::string_view file) {
  std::istringstream lines{std::string(text)};
  std::string line;
  for (int number = 1; std::getline(lines, line); ++number) {
    std::istringstream words(line);
    std::string marker;
    std::string patterns;
    std::string rest;
    words >> patterns;
    if (patterns.starts_with('@')) {
      marker = patterns;
      words >> patterns;
    }
    if (patterns.starts_with('#') || !is_named_by(patterns) || !std::getline(words, rest)) continue;
    Entry entry{parse_public_key(rest), fmt::format("{}:{}", file, number)};
    if (entry.key.empty()) continue;
    if (marker.empty()) {
      trusted_.push_back(std::move(entry));
    } else if (marker == "@revoked") {
      revoked_.push_back(std::move(entry));
    } else if (marker == "@cert-authority") {
      has_certificate_authority_ = true;
    }
  }
}

KeyVerdict KnownHost::judge(std::string_view key) const {
  for (const Entry& entry : revoked_) {
    if (entry.key == key) return {KeyStanding::kRevoked, entry.place};
  }
  for (const Entry& entry : trusted_) {
    if (entry.key == key) return {KeyStanding::kKnown, entry.place};
  }
  if (trusted_.empty()) return {};
  return {KeyStanding::kChanged, trusted_.back().place};
}

std::vector<std::string> KnownHost::key_types() const {
  std::vector<std::string> types;
  types.reserve(trusted_.size());
  for (const Entry& entry : trusted_) types.push_back(key_type(entry.key));
  return types;
}

std::string KnownHost::line_for(std::string_view key) const {
  return fmt::format("{} {} {}\n", name_, key_type(key), to_base64(key));
}

bool KnownHost::is_named_by(std::string_view patterns) const {
  if (patterns.starts_with(kHashMark)) {
    const std::string_view rest = patterns.substr(kHashMark.size());
    return patterns == hashed_name(name_, from_base64(rest.substr(0, rest.find('|'))));
  }
  bool is_named = false;
  for (const std::string& pattern : split_list(patterns)) {
    if (pattern.starts_with('!') && matches(pattern.substr(1), name_)) return false;
    is_named = is_named || matches(pattern, name_);
  }
  return is_named;
}

}  // namespace hvd::launcher
