// Encodes the rendezvous server's address and secret, and passes them from rank 0 to the other
// ranks.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "rendezvous/session.h"

namespace hvd {

// Every encoded address has this size, so that one broadcast carries it.
inline constexpr std::size_t kEncodedAddressBytes = 1024;

// Overwrites every rank's bytes with those of rank 0. All have the same length.
using Broadcast = std::function<void(std::string& bytes)>;
// Returns the bytes of every rank, in order. All have the same length.
using Allgather = std::function<std::string(const std::string& own)>;

// A broadcast that tells nothing to whoever reads the network. It calls each of the two once.
Broadcast encrypted_broadcast(Broadcast broadcast, Allgather allgather, int rank);

// The format is "<port> <secret> <address>,<address>", padded with blanks. Addresses that do not
// fit are left out.
std::string encode_address(const RendezvousAddress& address);
std::optional<RendezvousAddress> decode_address(std::string_view text);

// Passes an encoded address through a file that only its owner can read.
class AddressFile {
 public:
  AddressFile(const std::filesystem::path& directory, std::string_view identity);

  const std::filesystem::path& path() const { return path_; }

  // write() and read() throw an Error on failure. A reader sees either the whole file or no file.
  void write(std::string_view encoded) const;
  std::string read() const;
  void remove() const noexcept;

 private:
  std::filesystem::path path_;
};

}  // namespace hvd
