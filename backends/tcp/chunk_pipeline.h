// Runs a collective as many small ones, called chunks, which are all on their way at once.
//
// Each chunk follows its own schedule as fast as its data arrives, so no link waits for a sum or
// for a round trip. A new chunk is opened whenever the links run short of things to send.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "backends/reduce/reduce.h"
#include "backends/tcp/mesh.h"
#include "backends/tcp/schedule.h"

namespace hvd {

// The arguments of one chunk, as in Collectives. The input of an allgather may be our own part of
// its output, and the output of a reducescatter may lie in its input.
struct Chunk {
  InputSpans input;
  OutputSpans output;
  Partition parts;
};

struct ChunkedCollective {
  enum class Kind : std::uint8_t { kAllreduce, kReducescatter, kAllgather, kBroadcast };

  Kind kind = Kind::kAllreduce;
  std::size_t chunks = 0;
  std::function<Chunk(std::size_t index)> chunk_at;
  Reduction reduction;
  int root = 0;

  // Optional, for chunks that another thread produces and consumes. That thread counts those that
  // may be opened, and then nudges the mesh. It is told how many have finished.
  const std::atomic<std::size_t>* released = nullptr;
  std::function<void(std::size_t count)> on_finished;
};

class ChunkPipeline {
 public:
  // The most chunks that are open at once. With chunks of 1 MiB, that covers a round trip of 50 ms
  // at 10 Gbit/s.
  static constexpr std::size_t kWindow = 64;

  // `peers` are all those that a schedule can name.
  ChunkPipeline(Mesh& mesh, std::vector<int> peers, std::size_t chunk_bytes);

  void run(const ChunkedCollective& collective);

 private:
  using Buffer = std::vector<std::byte>;
  struct Arrival {
    Receive transfer;
    Buffer operand;  // Holds data that is to be reduced.
  };
  struct OpenChunk {
    std::uint64_t number = 0;  // Counts all chunks that this group has ever run.
    Schedule schedule;
    // Hops work on `work`. Until the first one has ended, our own data is in `source`.
    InputSpans source;
    OutputSpans work;
    Buffer buffer;  // Holds `work` for a reducescatter, whose result is then copied out.
    Range own_part;
    OutputSpans output;
    std::size_t hop = 0;
    Send send;
    std::vector<Arrival> arrivals;  // By hop.
  };

  bool advance();
  std::size_t lead() const;
  bool may_open() const;
  void open_next();
  void plan(OpenChunk& open, Chunk chunk);
  void scale_beforehand(OpenChunk& open) const;
  void expect(std::uint64_t tag);
  void begin_hop(OpenChunk& open);
  bool end_hop(OpenChunk& open);
  std::span<std::byte> take_buffer(Buffer& buffer, std::size_t size);
  void return_buffer(Buffer& buffer);

  Mesh* mesh_;
  std::vector<int> peers_;
  std::size_t chunk_bytes_;
  int rank_;
  int size_;

  const ChunkedCollective* collective_ = nullptr;
  std::size_t opened_ = 0;        // Of the present collective.
  Clock::duration round_trip_{};  // The longest of the links.
  std::uint64_t next_number_ = 0;
  std::deque<OpenChunk> open_;
  std::vector<Buffer> spare_buffers_;  // The last is the most likely to be in the cache.
};

}  // namespace hvd
