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

// A block of elements as it travels. Each stands for `scale`, or for `-scale` if its bit is set.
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
  std::size_t stride;  // In packets, from one sender's to the next one's.
  float* error;
  Packet* packets;
};

struct Tracking {
  const Packet* packets;
  const float* momentum;  // Of the step before.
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

// Compresses this rank's next momentum plus `error`, and leaves there what the packets miss.
void pack(const Packing& job, std::size_t count);

// Does the same for the mean of the senders' packets.
void combine(const Combining& job, std::size_t count);

// Updates `variance` by the gradient that leads from `momentum` to the packets. Returns its least,
// outside the blocks of zeros: those of unused weights would fade for ever, and decide alone.
float track_variance(const Tracking& job, std::size_t count);

// Unpacks into `momentum`, and sets `weights` to weights * retention - momentum * step_size.
void descend(const Descent& job, std::size_t count);

double sum_of_squares(const float* values, std::size_t count);

// Lets tests stand in for other processors: uses this one's `index`th best instruction set from now
// on, and returns its name. If there is none, goes back to the best and returns null.
const char* use_instruction_set(std::size_t index);

}  // namespace hvd::python::one_bit
