#include "backends/shm/in_place.h"

#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <utility>

#include "backends/shm/copies.h"
#include "backends/shm/file_server.h"
#include "common/scope_exit.h"

namespace hvd {
namespace {

// A rank's part of a tensor has at least this size. Smaller ones are copied about as quickly.
constexpr std::size_t kSmallestPart = std::size_t{16} << 10;

bool is_revoked(const std::unique_ptr<Mapping>& heap) {
  return heap && reinterpret_cast<const SharedHeap::Header*>(heap->base())->is_revoked;
}

[[noreturn]] void throw_revoked() {
  throw Error(ErrorKind::kTransport,
              "lost shared memory during a reduction, since a rank has failed, or has forked "
              "without room for a copy of that memory");
}

// The peers' heaps must not take address space that the program may need later.
void check_address_space(const std::vector<SharedHeap::File>& files) {
  constexpr std::uint64_t kLargestShare = 16;
  std::uint64_t bytes = 0;
  for (const SharedHeap::File& file : files) bytes += file.bytes;
  rlimit limit{};
  if (::getrlimit(RLIMIT_AS, &limit) == 0 && bytes > limit.rlim_cur / kLargestShare) {
    throw system_error("map it under this `ulimit -v`", ENOMEM);
  }
}

// Takes one step. The text must fit a slot.
std::vector<std::string> allgather_text(Lockstep& lockstep, const std::string& own) {
  std::memcpy(lockstep.outbox(), own.c_str(), own.size() + 1);
  lockstep.exchange();
  std::vector<std::string> all(lockstep.size());
  for (int rank = 0; rank < lockstep.size(); ++rank) {
    all[rank] = reinterpret_cast<const char*>(lockstep.inbox(rank));
  }
  return all;
}

}  // namespace

InPlaceReducer::InPlaceReducer(Lockstep& lockstep, Group group)
    : lockstep_(&lockstep),
      group_(std::move(group)),
      files_(lockstep.size()),
      heaps_(lockstep.size()),
      sources_(lockstep.size()),
      targets_(lockstep.size()) {}

std::vector<Range> InPlaceReducer::allreduce(const InputSpans& input, const OutputSpans& output,
                                             const Reduction& reduction) {
  return run(input, &output, [&](const std::vector<Pieces>& common) {
    // A rank always takes the same part of a tensor, however that is fused. Otherwise it would come
    // to map all pages of all heaps, and they would count in its resident size.
    for (const Pieces& pieces : common) {
      const Range own = Partition::even(pieces.front().range.size, group_.size()).part(group_.rank);
      if (own.size == 0) continue;
      const Range range{pieces.front().range.offset + own.offset, own.size};
      point_sources_at(pieces, input, range);
      for (int rank = 0; rank < group_.size(); ++rank) {
        targets_[rank] = rank == group_.rank
                             ? output.contiguous(range)
                             : heaps_[rank]->base() + pieces[rank].output + own.offset;
      }
      reduce_to_all(group_.rank, sources_, targets_, range.size, reduction);
      lockstep_->counts().bytes += 2 * range.size * (group_.size() - 1);
    }
  });
}

std::vector<Range> InPlaceReducer::reducescatter(const InputSpans& input, const Partition& parts,
                                                 const OutputSpans& output,
                                                 const Reduction& reduction) {
  return run(input, nullptr, [&](const std::vector<Pieces>& common) {
    const Range share = parts.part(group_.rank);
    for (const Pieces& pieces : common) {
      const Range own = within(share, pieces.front().range);
      output.for_each(own, [&](std::byte* result, Range part) {
        point_sources_at(pieces, input, {share.offset + own.offset + part.offset, part.size});
        reduce(result, sources_, part.size, reduction);
      });
    }
  });
}

void InPlaceReducer::point_sources_at(const Pieces& pieces, const InputSpans& input, Range range) {
  const std::size_t skipped = range.offset - pieces.front().range.offset;
  for (int rank = 0; rank < group_.size(); ++rank) {
    sources_[rank] = rank == group_.rank ? input.contiguous(range)
                                         : heaps_[rank]->base() + pieces[rank].input + skipped;
  }
}

// If the job fails, a slow peer may go on reading and writing our tensors after we have returned
// them to the program. So we revoke our heap first, which also tells that peer to discard its work.
template <typename Work>
std::vector<Range> InPlaceReducer::run(const InputSpans& input, const OutputSpans* output,
                                       Work work) {
  if (is_off_) return {};
  const Offer offer = write_offer(input, output);
  try {
    lockstep_->exchange();
    const std::vector<Pieces> common = find_common_pieces();
    if (common.empty() || !map_heaps()) return {};
    work(common);
    __sync_synchronize();  // The flags must be read after the tensors.
    if (std::ranges::any_of(heaps_, is_revoked)) throw_revoked();
    lockstep_->exchange();
    // Another process set may have revoked our heap, so that our peers' results did not arrive.
    if (group_.heap->file().number != offer.file.number) throw_revoked();
    std::vector<Range> done;
    done.reserve(common.size());
    for (const Pieces& pieces : common) done.push_back(pieces.front().range);
    return done;
  } catch (...) {
    if (offer.count > 0) group_.heap->revoke();
    throw;
  }
}

// The offer goes into the note of our outbox, and its pieces into the outbox itself.
InPlaceReducer::Offer InPlaceReducer::write_offer(const InputSpans& input,
                                                  const OutputSpans* output) {
  SharedHeap& heap = *group_.heap;
  Offer offer{.file = heap.file()};
  const std::size_t room = offer.file.bytes == 0 ? 0 : lockstep_->capacity() / sizeof(Piece);
  const std::size_t smallest = kSmallestPart * (output == nullptr ? 1 : group_.size());
  input.for_each({0, input.size()}, [&](const std::byte* from, Range range) {
    if (range.size < smallest || offer.count == room) return;
    const std::byte* to = output == nullptr ? from : output->contiguous(range);
    const auto input_offset = heap.offset_of(from, range.size);
    const auto output_offset = heap.offset_of(to, range.size);
    if (!input_offset || !output_offset) return;
    const Piece piece{range, *input_offset, *output_offset};
    std::memcpy(lockstep_->outbox() + offer.count++ * sizeof(piece), &piece, sizeof(piece));
  });
  // The offsets might be those of a new file, if another process set has just revoked the heap.
  if (heap.file().number != offer.file.number) offer.count = 0;
  std::memcpy(lockstep_->outbox() - Lockstep::kNoteBytes, &offer, sizeof(offer));
  return offer;
}

InPlaceReducer::Offer InPlaceReducer::offer_of(int rank) const {
  Offer offer;
  std::memcpy(&offer, lockstep_->inbox(rank) - Lockstep::kNoteBytes, sizeof(offer));
  return offer;
}

std::vector<InPlaceReducer::Pieces> InPlaceReducer::find_common_pieces() const {
  const auto offered_by = [this](int rank) {
    return std::span(reinterpret_cast<const Piece*>(lockstep_->inbox(rank)), offer_of(rank).count);
  };
  const auto start_of = [](const Piece& piece) { return piece.range.offset; };
  std::vector<Pieces> common;
  for (const Piece& wanted : offered_by(0)) {
    Pieces pieces;
    for (int rank = 0; rank < group_.size(); ++rank) {
      const auto offered = offered_by(rank);
      const auto found = std::ranges::lower_bound(offered, start_of(wanted), {}, start_of);
      if (found == offered.end() || found->range != wanted.range) break;
      pieces.push_back(*found);
    }
    if (std::ssize(pieces) == group_.size()) common.push_back(std::move(pieces));
  }
  return common;
}

// Maps the heaps that are new or have grown, in two more steps. Returns whether all ranks could.
bool InPlaceReducer::map_heaps() {
  std::vector<SharedHeap::File> files(group_.size());
  for (int rank = 0; rank < group_.size(); ++rank) files[rank] = offer_of(rank).file;
  if (files == files_) return true;

  group_.heap->hold_forks();
  const ScopeExit release([this] { group_.heap->release_forks(); });
  std::optional<FileServer> server;
  try {
    if (files[group_.rank] != files_[group_.rank]) {
      server.emplace(group_.heap->open_file(files[group_.rank].number), group_.session->secret(),
                     group_.log);
    }
  } catch (const std::exception& fault) {
    group_.log.write(LogLevel::kInfo, fault.what());  // The peers then find no socket.
  }
  const auto socket_names = allgather_text(*lockstep_, server ? server->socket_name() : "");
  const std::string verdict = try_to_map(socket_names, files) ? "" : "failed";
  is_off_ = !std::ranges::all_of(allgather_text(*lockstep_, verdict), &std::string::empty);
  if (is_off_) heaps_.clear();
  files_ = std::move(files);
  return !is_off_;
}

bool InPlaceReducer::try_to_map(const std::vector<std::string>& socket_names,
                                const std::vector<SharedHeap::File>& files) {
  const auto check = [this] { lockstep_->throw_if_aborted(); };
  for (int distance = 1; distance < group_.size(); ++distance) {
    const int peer = (group_.rank + distance) % group_.size();
    if (files[peer] == files_[peer]) continue;
    try {
      heaps_[peer].reset();
      check_address_space(files);
      const Descriptor file = fetch_file(socket_names[peer], group_.session->secret(),
                                         {Deadline::after(group_.silence_limit), check});
      heaps_[peer] = std::make_unique<Mapping>(file, files[peer].bytes);
    } catch (const Error& fault) {
      check();
      group_.log.write(LogLevel::kInfo,
                       fmt::format("tensors are copied from now on, since this rank has no access "
                                   "to the shared memory of {}: {}",
                                   group_.describe(peer), fault.what()));
      return false;
    }
  }
  return true;
}

}  // namespace hvd
