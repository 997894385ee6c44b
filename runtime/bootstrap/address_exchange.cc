#include "runtime/bootstrap/address_exchange.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <span>
#include <sstream>
#include <utility>

#include "common/descriptor.h"
#include "common/error.h"
#include "common/scope_exit.h"
#include "net/key_pair.h"
#include "net/secret.h"

namespace hvd {

// The bytes are sent once, and only their short password is encrypted for each rank.
Broadcast encrypted_broadcast(Broadcast broadcast, Allgather allgather, int rank) {
  return [broadcast = std::move(broadcast), allgather = std::move(allgather),
          rank](std::string& bytes) {
    const KeyPair keys = KeyPair::generate();
    const std::size_t key_size = keys.public_key().size();
    const std::string public_keys = allgather(keys.public_key());
    const auto shared_with = [&](std::size_t other) {
      return keys.agree_with(public_keys.substr(other * key_size, key_size));
    };
    const Secret password = Secret::generate();
    const std::size_t length = password.text().size();
    std::string message = password.mask(bytes);
    for (std::size_t other = 1; other < public_keys.size() / key_size; ++other) {
      message += rank == 0 ? shared_with(other).mask(password.text()) : std::string(length, '\0');
    }
    broadcast(message);
    if (rank == 0) return;
    const Secret sent(
        shared_with(0).mask(message.substr(bytes.size() + (rank - 1) * length, length)));
    bytes = sent.mask(message.substr(0, bytes.size()));
  };
}

std::string encode_address(const RendezvousAddress& address) {
  std::string text = fmt::format("{} {} {}", address.port, address.secret.text(), address.host);
  if (text.size() > kEncodedAddressBytes) text.resize(text.rfind(',', kEncodedAddressBytes));
  text.resize(kEncodedAddressBytes, ' ');
  return text;
}

std::optional<RendezvousAddress> decode_address(std::string_view text) {
  std::istringstream words{std::string(text)};
  RendezvousAddress address;
  std::string secret;
  if (text.size() != kEncodedAddressBytes || !(words >> address.port >> secret >> address.host)) {
    return std::nullopt;
  }
  address.secret = Secret(secret);
  return address;
}

namespace {

// Hash the identity, since it is other programs' text of any length and with any characters.
std::string name_for(std::string_view identity) {
  const std::string digest = Secret("address file").sign(identity);
  return fmt::format("job-{:02x}", fmt::join(std::as_bytes(std::span(digest)).first(16), ""));
}

}  // namespace

AddressFile::AddressFile(const std::filesystem::path& directory, std::string_view identity)
    : path_(directory / name_for(identity)) {}

void AddressFile::write(std::string_view encoded) const {
  std::error_code reported_by_open;
  std::filesystem::create_directories(path_.parent_path(), reported_by_open);
  const std::string action = "write " + path_.string();
  const std::string draft = fmt::format("{}.{}", path_.string(), random_text(8));
  Descriptor file = Descriptor::checked(
      ::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR), action);
  const ScopeExit tidy([&] { ::unlink(draft.c_str()); });
  errno = ENOSPC;  // A short write sets no errno.
  const bool is_whole =
      std::cmp_equal(::write(file.get(), encoded.data(), encoded.size()), encoded.size());
  // Check close() too, since that is when the bytes are sent to a file server.
  if (!is_whole || ::close(file.release()) != 0 || ::rename(draft.c_str(), path_.c_str()) != 0) {
    throw system_error(action);
  }
}

std::string AddressFile::read() const {
  // NFS remembers for a minute that a name was missing, unless its directory is opened again.
  const Descriptor directory(
      ::open(path_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const std::string action = "read " + path_.string();
  const Descriptor file = Descriptor::checked(
      ::open(path_.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC), action);
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) throw system_error(action);
  if (status.st_uid != ::geteuid()) {
    throw Error(ErrorKind::kSystem, path_.string() + " belongs to another user");
  }
  std::string encoded(kEncodedAddressBytes, '\0');
  const ssize_t count = ::read(file.get(), encoded.data(), encoded.size());
  if (count < 0) throw system_error(action);
  encoded.resize(count);
  return encoded;
}

void AddressFile::remove() const noexcept { ::unlink(path_.c_str()); }

}  // namespace hvd
