#include "backends/adasum.h"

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

Products multiply(const Vector& a, const Vector& b) {
  Products products;
  for (std::size_t index = 0; index < a.size(); ++index) {
    products.ab += a[index] * b[index];
    products.aa += a[index] * a[index];
    products.bb += b[index] * b[index];
  }
  return products;
}

double coefficient(double ab, double own_square) {
  return own_square < std::numeric_limits<double>::min() ? 1 : 1 - ab / (2 * own_square);
}

// `slices` holds a list of vectors for each tensor. It adds neighbours, which halves each list.
void add_neighbours(Backend& backend, std::vector<std::vector<Vector>>& slices) {
  std::vector<Products> products;
  for (const std::vector<Vector>& list : slices) {
    for (std::size_t a = 0; a < list.size(); a += 2)
      products.push_back(multiply(list[a], list[a + 1]));
  }
  const auto bytes = std::as_writable_bytes(std::span(products));
  backend.allreduce({bytes.data(), bytes.size()}, {bytes.data(), bytes.size()},
                    {DataType::kFloat64});

  auto whole = products.begin();
  for (std::vector<Vector>& list : slices) {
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

}  // namespace

// Each rank gets one slice of every rank's tensors, and works through the whole tree for it. Only
// the dot products need the others. So the data moves as much as for a plain sum.
void adasum(Backend& backend, int rank, int size, std::span<const AdasumTensor> tensors,
            const Reduction& reduction, std::span<const int> teams) {
  std::vector<Partition> cuts;
  for (const AdasumTensor& tensor : tensors) cuts.push_back(Partition::even(tensor.bytes, size));
  InputSpans inputs;
  OutputSpans outputs;
  Partition shares;
  for (int member = 0; member < size; ++member) {
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      const Range slice = cuts[index].part(member);
      inputs.add(tensors[index].input + slice.offset, slice.size);
      outputs.add(tensors[index].output + slice.offset, slice.size);
    }
    shares.add(inputs.size() - shares.total());
  }
  const std::size_t own_bytes = shares.part(rank).size;
  Partition arrivals;
  for (int member = 0; member < size; ++member) arrivals.add(own_bytes);
  std::vector<std::byte> buffer(arrivals.total());
  backend.alltoall(inputs, shares, {buffer.data(), buffer.size()}, arrivals);

  std::vector<std::vector<Vector>> slices(tensors.size());
  const std::byte* arrived = buffer.data();
  for (int member = 0; member < size; ++member) {
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      const std::size_t bytes = cuts[index].part(rank).size;
      slices[index].push_back(widen(arrived, bytes / size_of(reduction.type), reduction));
      arrived += bytes;
    }
  }
  for (std::vector<Vector>& list : slices) {
    if (!teams.empty()) list = average_teams(list, teams);
  }
  while (!slices.empty() && slices.front().size() > 1) add_neighbours(backend, slices);

  std::byte* result = buffer.data();
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    narrow(slices[index].front(), result, reduction);
    result += cuts[index].part(rank).size;
  }
  backend.allgather({buffer.data(), own_bytes}, outputs, shares);
}

}  // namespace hvd
