// The arithmetic of the 1-bit optimizers, on `count` float32 elements.
//
// Ranks on different processors must keep identical weights. So all but `pack` and `combine`, whose
// results are sent, give the same bits with every instruction set.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace hvd::python::one_bit {

constexpr std::size_t kBlock = 512;

// A compressed block of elements. Each element is `scale`, or `-scale` if its bit is set.
struct Packet {
  std::array<std::uint32_t, kBlock / 32> signs;
  float scale;
};

struct Moments {
  const float* gradient;
  float* mean;
  float* variance;
  float* preconditioner;  // Is set to 1 / (sqrt(variance / correction) + epsilon).
  double beta1, beta2, correction, epsilon;
};

struct Packing {
  const float* gradient;
  const float* preconditioner;
  const float* momentum;
  float* error;
  Packet* packets;
  double beta1, bound;
};

struct Combining {
  const Packet* received;
  std::size_t senders;
  std::size_t stride;  // The distance from one sender's packets to the next sender's.
  float* error;
  Packet* packets;
};

struct Tracking {
  const Packet* packets;
  const float* momentum;  // The momentum of the previous step.
  float* variance;
  double beta1, beta2;
};

struct Descent {
  const Packet* packets;
  float* momentum;
  float* weights;
  double retention, step_size;
};

// Updates Adam's moments.
void update_moments(const Moments& job, std::size_t count);

// Compresses this rank's next momentum plus `error`, and stores the compression error in `error`.
void pack(const Packing& job, std::size_t count);

// Compresses the mean of the senders' packets in the same way.
void combine(const Combining& job, std::size_t count);

// Updates `variance` with the gradient that is implied by the change from `momentum` to the
// packets. Returns the smallest variance outside all-zero blocks, since that of unused weights
// would decay for ever and dominate.
float track_variance(const Tracking& job, std::size_t count);

// Unpacks into `momentum`, and sets `weights` to weights * retention - momentum * step_size.
void descend(const Descent& job, std::size_t count);

double sum_of_squares(const float* values, std::size_t count);

// Lets tests emulate other processors: switches to the `index`th best instruction set, and returns
// its name. If there is none, returns to the best one and returns null.
const char* use_instruction_set(std::size_t index);

}  // namespace hvd::python::one_bit
