#include "backends/algorithms/adasum.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <vector>

namespace hvd {
namespace {

using Vector = std::vector<double>;

Vector widen(const std::byte* bytes, std::size_t count, const Reduction& reduction) {
  Vector values(count);
  if (count == 0) return values;
  if (reduction.type == DataType::kFloat64) {
    std::memcpy(values.data(), bytes, count * sizeof(double));
  } else {
    std::vector<float> floats(count);
    if (reduction.type == DataType::kFloat32) {
      std::memcpy(floats.data(), bytes, count * sizeof(float));
    } else {
      widen_halves(reduction.type, bytes, floats);
    }
    std::ranges::copy(floats, values.begin());
  }
  for (double& value : values) value *= reduction.prescale;
  return values;
}

void narrow(Vector& values, std::byte* bytes, const Reduction& reduction) {
  if (values.empty()) return;
  for (double& value : values) value *= reduction.postscale;
  if (reduction.type == DataType::kFloat64) {
    std::memcpy(bytes, values.data(), values.size() * sizeof(double));
    return;
  }
  const std::vector<float> floats(values.begin(), values.end());
  if (reduction.type == DataType::kFloat32) {
    std::memcpy(bytes, floats.data(), floats.size() * sizeof(float));
  } else {
    narrow_to_halves(reduction.type, floats, bytes);
  }
}

struct Products {
  double ab = 0;
  double aa = 0;
  double bb = 0;
};

void accumulate(const Vector& a, const Vector& b, Products& products) {
  Products sums = products;
  for (std::size_t index = 0; index < a.size(); ++index) {
    sums.ab += a[index] * b[index];
    sums.aa += a[index] * a[index];
    sums.bb += b[index] * b[index];
  }
  products = sums;
}

double coefficient(double ab, double own_square) {
  return own_square < std::numeric_limits<double>::min() ? 1 : 1 - ab / (2 * own_square);
}

// Combines each pair of neighbours, which halves the list. `whole` has their dot products over the
// whole tensor.
void add_neighbours(std::vector<Vector>& list, const Products* whole) {
  for (std::size_t pair = 0; 2 * pair < list.size(); ++pair, ++whole) {
    Vector sum = std::move(list[2 * pair]);
    const Vector& b = list[2 * pair + 1];
    const double of_a = coefficient(whole->ab, whole->aa);
    const double of_b = coefficient(whole->ab, whole->bb);
    for (std::size_t index = 0; index < sum.size(); ++index) {
      sum[index] = of_a * sum[index] + of_b * b[index];
    }
    list[pair] = std::move(sum);
  }
  list.resize(list.size() / 2);
}

std::vector<Vector> average_teams(const std::vector<Vector>& members, std::span<const int> teams) {
  std::vector<Vector> means(std::ranges::max(teams) + 1, Vector(members.front().size()));
  for (std::size_t member = 0; member < members.size(); ++member) {
    Vector& mean = means[teams[member]];
    const auto team_size = static_cast<double>(std::ranges::count(teams, teams[member]));
    for (std::size_t index = 0; index < mean.size(); ++index) {
      mean[index] += members[member][index] / team_size;
    }
  }
  return means;
}

// The part of one tensor that one member works on in one window.
struct Shard {
  std::size_t tensor;
  Range range;
  // Only in our own shards: a vector for each member, or for each node of the current tree level.
  std::vector<Vector> vectors;
};

// Splits each tensor into a slice for each member, and transfers the slices one window at a time.
class Slicer {
 public:
  Slicer(Backend& backend, int rank, int size, std::span<const AdasumTensor> tensors,
         std::size_t window_bytes)
      : backend_(&backend), rank_(rank), size_(size), tensors_(tensors), shares_(size) {
    for (const AdasumTensor& tensor : tensors) {
      const Partition& cut = cuts_.emplace_back(Partition::even(tensor.bytes, size));
      for (int member = 0; member < size; ++member) shares_[member].add(cut.part(member).size);
    }
    // The first member has the largest share.
    const std::size_t largest = shares_.front().total();
    stride_ = std::max(kCacheLine, std::min(whole_lines(window_bytes / size), largest));
    windows_ = count_passes(largest, stride_);
  }

  std::size_t windows() const { return windows_; }

  // Fetches every member's data for our window.
  std::vector<Shard> fetch(std::size_t pass, const Reduction& reduction) {
    InputSpans inputs;
    const Partition sent = lay_out(pass, [&](const AdasumTensor& tensor, Range range) {
      const bool is_absent = tensor.input == nullptr;
      inputs.add(is_absent ? spare(inputs.size(), range.size) : tensor.input + range.offset,
                 range.size);
    });
    Partition arrivals;
    for (int member = 0; member < size_; ++member) arrivals.add(sent.part(rank_).size);
    std::byte* arrived = borrow(buffer_, arrivals.total()).data();
    backend_->alltoall(inputs, sent, {arrived, arrivals.total()}, arrivals);

    std::vector<Shard> own = stretches_of(rank_, pass);
    for (int member = 0; member < size_; ++member) {
      for (Shard& shard : own) {
        const std::size_t count = shard.range.size / size_of(reduction.type);
        shard.vectors.push_back(widen(arrived, count, reduction));
        arrived += shard.range.size;
      }
    }
    return own;
  }

  // Sends the one remaining vector of each shard to all members.
  void publish(std::size_t pass, std::vector<Shard>& own, const Reduction& reduction) {
    std::size_t bytes = 0;
    for (Shard& shard : own) {
      narrow(shard.vectors.front(), buffer_.data() + bytes, reduction);
      bytes += shard.range.size;
    }
    OutputSpans outputs;
    const Partition parts = lay_out(pass, [&](const AdasumTensor& tensor, Range range) {
      const bool is_absent = tensor.output == nullptr;
      outputs.add(is_absent ? spare(outputs.size(), range.size) : tensor.output + range.offset,
                  range.size);
    });
    backend_->allgather({buffer_.data(), bytes}, outputs, parts);
  }

 private:
  std::vector<Shard> stretches_of(int member, std::size_t pass) const {
    const Partition& share = shares_[member];
    const Range wanted = window({0, share.total()}, pass, stride_);
    std::vector<Shard> shards;
    for (std::size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      const Range slice = share.part(static_cast<int>(tensor));
      const std::size_t begin = std::max(slice.offset, wanted.offset);
      const std::size_t end = std::min(slice.offset + slice.size, wanted.offset + wanted.size);
      if (begin >= end) continue;
      const std::size_t offset = cuts_[tensor].part(member).offset + (begin - slice.offset);
      shards.push_back({tensor, {offset, end - begin}});
    }
    return shards;
  }

  template <typename Add>
  Partition lay_out(std::size_t pass, Add add) const {
    Partition parts;
    for (int member = 0; member < size_; ++member) {
      for (const Shard& each : stretches_of(member, pass)) add(tensors_[each.tensor], each.range);
      parts.add(window({0, shares_[member].total()}, pass, stride_).size);
    }
    return parts;
  }

  // Scratch zeros for a tensor without memory, at their own offset within the window.
  std::byte* spare(std::size_t offset, std::size_t bytes) {
    const auto room = borrow(spare_, stride_ * size_).subspan(offset, bytes);
    std::ranges::fill(room, std::byte{});
    return room.data();
  }

  Backend* backend_;
  int rank_;
  int size_;
  std::span<const AdasumTensor> tensors_;
  std::vector<Partition> cuts_;    // Of each tensor, by member.
  std::vector<Partition> shares_;  // Of each member, by tensor.
  std::size_t stride_ = 0;
  std::size_t windows_ = 0;
  std::vector<std::byte> buffer_;
  std::vector<std::byte> spare_;
};

}  // namespace

// Each rank gets one slice of every rank's tensors, and computes the whole tree for that slice.
// Only the dot products involve other ranks. Each level needs them over whole tensors, and so takes
// one pass over the data.
void adasum(Backend& backend, int rank, int size, std::span<const AdasumTensor> tensors,
            const Reduction& reduction, std::span<const int> teams, std::size_t window_bytes) {
  Slicer slicer(backend, rank, size, tensors, window_bytes);
  std::vector<std::vector<Products>> levels;  // By tensor, and then by pair.
  std::vector<Shard> own;
  const auto climb = [&](std::size_t pass) {
    const bool is_at_hand = slicer.windows() == 1 && !levels.empty();
    if (!is_at_hand) {
      own.clear();  // Free it before the next window allocates as much.
      own = slicer.fetch(pass, reduction);
    }
    for (Shard& shard : own) {
      if (!is_at_hand && !teams.empty()) shard.vectors = average_teams(shard.vectors, teams);
      for (const auto& level : std::span(levels).last(is_at_hand ? 1 : levels.size())) {
        add_neighbours(shard.vectors, &level[shard.tensor * shard.vectors.size() / 2]);
      }
    }
  };

  const std::size_t leaves = teams.empty() ? size : std::ranges::max(teams) + 1;
  for (std::size_t pairs = leaves / 2; pairs > 0; pairs /= 2) {
    std::vector<Products> products(tensors.size() * pairs);
    for (std::size_t pass = 0; pass < slicer.windows(); ++pass) {
      climb(pass);
      for (const auto& [tensor, range, vectors] : own) {
        for (std::size_t pair = 0; pair < pairs; ++pair) {
          accumulate(vectors[2 * pair], vectors[2 * pair + 1], products[tensor * pairs + pair]);
        }
      }
    }
    const auto bytes = std::as_writable_bytes(std::span(products));
    backend.allreduce({bytes.data(), bytes.size()}, {bytes.data(), bytes.size()},
                      {DataType::kFloat64});
    levels.push_back(std::move(products));
  }
  for (std::size_t pass = 0; pass < slicer.windows(); ++pass) {
    climb(pass);
    slicer.publish(pass, own, reduction);
  }
}

}  // namespace hvd
