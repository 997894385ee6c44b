// How each element type is loaded into SIMD lanes and stored again.
// Highway includes this file once per instruction set, which is what the odd guard is for.
#if defined(HVD_REDUCE_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HVD_REDUCE_FORMATS_INL_H
#undef HVD_REDUCE_FORMATS_INL_H
#else
#define HVD_REDUCE_FORMATS_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace hvd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
struct Plain {
  using Stored = T;
  using Lane = T;

  template <typename D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    return hn::LoadU(d, reinterpret_cast<const T*>(from));
  }
  template <typename D>
  static HWY_INLINE void store(hn::Vec<D> value, D d, std::byte* to) {
    hn::StoreU(value, d, reinterpret_cast<T*>(to));
  }
};

// A 16-bit float, whose Codec converts between its bits in int32 lanes and float32.
template <typename Codec>
struct Narrow {
  using Stored = std::uint16_t;
  using Lane = float;

  template <typename D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    const auto bits = Plain<Stored>::load(hn::Rebind<Stored, D>(), from);
    return Codec::widen(d, hn::PromoteTo(hn::RebindToSigned<D>(), bits));
  }
  template <typename D>
  static HWY_INLINE void store(hn::Vec<D> value, D d, std::byte* to) {
    const hn::Rebind<Stored, D> d16;
    Plain<Stored>::store(hn::DemoteTo(d16, Codec::narrow(d, value)), d16, to);
  }
};

// Drops the low kBits of each lane, rounding to nearest and ties to even.
template <int kBits, typename D>
HWY_INLINE hn::Vec<D> round_off(D d, hn::Vec<D> bits) {
  const auto odd = hn::And(hn::ShiftRight<kBits>(bits), hn::Set(d, 1));
  const auto bias = hn::Add(hn::Set(d, (1 << (kBits - 1)) - 1), odd);
  return hn::ShiftRight<kBits>(hn::Add(bits, bias));
}

// Highway's own conversion truncates, which would bias every gradient toward zero.
struct Bfloat16Codec {
  template <typename D, typename Bits>
  static HWY_INLINE hn::Vec<D> widen(D d, Bits bits) {
    return hn::BitCast(d, hn::ShiftLeft<16>(bits));
  }
  template <typename D>
  static HWY_INLINE auto narrow(D /*d*/, hn::Vec<D> value) {
    const hn::RebindToUnsigned<D> du;
    const auto bits = hn::BitCast(du, value);
    const auto quiet_nan = hn::Or(hn::ShiftRight<16>(bits), hn::Set(du, 0x40));
    const auto is_nan = hn::RebindMask(du, hn::IsNaN(value));
    return hn::BitCast(hn::RebindToSigned<D>(),
                       hn::IfThenElse(is_nan, quiet_nan, round_off<16>(du, bits)));
  }
};
using Bfloat16 = Narrow<Bfloat16Codec>;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

// These targets convert in hardware.
struct Float16 {
  using Stored = hwy::float16_t;
  using Lane = float;

  template <typename D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    return hn::PromoteTo(d, Plain<Stored>::load(hn::Rebind<Stored, D>(), from));
  }
  template <typename D>
  static HWY_INLINE void store(hn::Vec<D> value, D /*d*/, std::byte* to) {
    const hn::Rebind<Stored, D> d16;
    Plain<Stored>::store(hn::DemoteTo(d16, value), d16, to);
  }
};

#else

// Highway's emulation truncates and cannot produce infinity, which loss scaling depends on.
struct Float16Codec {
  static constexpr std::int32_t kRebias = (127 - 15) << 23;
  static constexpr std::int32_t kInfinity = 0x7c00;
  static constexpr std::int32_t kSmallestNormal = 0x0400;
  static constexpr std::int32_t kWideInfinity = 0x7f800000;

  template <typename D, typename Bits>
  static HWY_INLINE hn::Vec<D> widen(D d, Bits bits) {
    const hn::RebindToSigned<D> di;
    const auto magnitude = hn::And(bits, hn::Set(di, 0x7fff));
    const auto shifted = hn::ShiftLeft<13>(magnitude);
    const auto subnormal = hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24F));
    auto wide = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kInfinity)),
                               hn::Add(shifted, hn::Set(di, kRebias)),
                               hn::Or(shifted, hn::Set(di, kWideInfinity)));
    wide = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kSmallestNormal)),
                          hn::BitCast(di, subnormal), wide);
    return hn::BitCast(d, hn::Or(wide, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
  }

  template <typename D>
  static HWY_INLINE auto narrow(D d, hn::Vec<D> value) {
    const hn::RebindToSigned<D> di;
    const auto bits = hn::BitCast(di, value);
    const auto magnitude = hn::And(bits, hn::Set(di, 0x7fffffff));
    // At 0.5, the last bit of a float32 is worth 2^-24, so adding 0.5 does the rounding.
    const auto half = hn::Set(d, 0.5F);
    const auto subnormal =
        hn::Sub(hn::BitCast(di, hn::Add(hn::BitCast(d, magnitude), half)), hn::BitCast(di, half));
    const auto normal = round_off<13>(di, hn::Sub(magnitude, hn::Set(di, kRebias)));
    const auto nan =
        hn::Or(hn::And(hn::ShiftRight<13>(magnitude), hn::Set(di, 0x3ff)), hn::Set(di, 0x7e00));
    auto result = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kRebias + (kSmallestNormal << 13))),
                                 subnormal, hn::Min(normal, hn::Set(di, kInfinity)));
    result = hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, kWideInfinity)), nan, result);
    return hn::Or(result, hn::And(hn::ShiftRight<16>(bits), hn::Set(di, 0x8000)));
  }
};
using Float16 = Narrow<Float16Codec>;

#endif

}  // namespace hvd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
