// float32 to and from every 8-bit float. TileLang's own types mean whichever encoding the chip
// has, so here they only carry the byte.
#include <tl_templates/hip/hip_fp8.h>

namespace tl_mfma::num {

enum Specials {
  ieee,          // The top exponent holds the infinities and the NaNs.
  all_ones,      // 0x7f and 0xff are NaN.
  negative_zero, // 0x80 is NaN.
};

// `native` says that the chip's conversion instructions use this encoding.
template <class Byte, int mantissa, int bias, Specials specials, bool native> struct Float8 {
  static TL_DEVICE float widen(Byte x) {
    u8 code = bits_or_value(x);
    if constexpr (native)
      if (!__builtin_constant_p(code))
        return mantissa == 3 ? __builtin_amdgcn_cvt_f32_fp8(code, 0)
                             : __builtin_amdgcn_cvt_f32_bf8(code, 0);
    return decode(Halves(code << 8))[0];
  }

  template <int n> static TL_DEVICE Lanes<float, n> widen(Lanes<u8, n> x) {
    if constexpr (!native)
      return to<float>(by_pairs<_Float16, n>([&](int i) { return decode(spread<true>(x, i)); }));
    else if constexpr (n == 2) return unpack<false>(__builtin_bit_cast(u16, x));
    else {
      auto words = as<u32, n / 4>(x);
      return by_pairs<float, n>([&](int i) {
        return i % 4 ? unpack<true>(words[i / 4]) : unpack<false>(words[i / 4]);
      });
    }
  }

  // `clamps` is false for values that the format holds.
  template <bool clamps> static TL_DEVICE Byte narrow(float x) {
    if constexpr (native)
      if (!__builtin_constant_p(x))
        return __builtin_bit_cast(Byte, u8(pack<clamps, false>(x, x, 0)));
    return __builtin_bit_cast(Byte, encode(x));
  }

  template <bool clamps, int n> static TL_DEVICE Lanes<u8, n> narrow(Lanes<float, n> x) {
    if constexpr (!native)
      return by_pairs<u8, n>([&](int i) { return lanes(encode(x[i]), encode(x[i + 1])); });
    else if constexpr (n == 2) return as<u8, 2>(u16(pack<clamps, false>(x[0], x[1], 0)));
    else {
      Lanes<u32, n / 4> words;
#pragma unroll
      for (int i = 0; i < n; i += 4) {
        // A register that needs no clearing.
        u32 spare = __builtin_bit_cast(u32, clamps ? saturate(x[i]) : x[i]);
        u32 low = pack<clamps, false>(x[i], x[i + 1], spare);
        words[i / 4] = pack<clamps, true>(x[i + 2], x[i + 3], low);
      }
      return as<u8, n>(words);
    }
  }

private:
  using Halves = Lanes<u16, 2>;
  static constexpr int dropped = 23 - mantissa;
  static constexpr u32 rebias = (127 - bias) << 23;
  static constexpr u32 last_code = 0x7f - (specials == ieee ? 1 << mantissa : specials == all_ones);
  static constexpr float largest = __builtin_bit_cast(float, rebias + (last_code << dropped));

  // Clamps finite values. The sum brings back infinities and NaNs, and is lost in any other value.
  static TL_DEVICE float saturate(float x) {
    return __builtin_fmaf(x, 0x1p-126f, __builtin_amdgcn_fmed3f(x, -largest, largest));
  }

  template <bool clamps, bool high> static TL_DEVICE u32 pack(float a, float b, u32 word) {
    if constexpr (clamps) a = saturate(a), b = saturate(b);
    if constexpr (mantissa == 3) return __builtin_amdgcn_cvt_pk_fp8_f32(a, b, word, high);
    else return __builtin_amdgcn_cvt_pk_bf8_f32(a, b, word, high);
  }

  template <bool high> static TL_DEVICE Lanes<float, 2> unpack(u32 word) {
    if constexpr (mantissa == 3) return as<float, 2>(__builtin_amdgcn_cvt_pk_f32_fp8(word, high));
    else return as<float, 2>(__builtin_amdgcn_cvt_pk_f32_bf8(word, high));
  }

  static TL_DEVICE u8 encode(float x) {
    float size = __builtin_fminf(__builtin_fabsf(x), largest);
    // Adding a power of two whose last place is the result's rounds, and leaves the significand
    // in the low bits of the sum. Denormals have the last place of the lowest normal exponent.
    constexpr u32 lowest = rebias + (1 << 23);
    u32 exponent = __builtin_elementwise_max(__builtin_bit_cast(u32, size) & 0x7f800000, lowest);
    u32 sum = __builtin_bit_cast(u32, size + __builtin_bit_cast(float, exponent + (dropped << 23)));
    u8 code = sum + ((exponent - lowest) >> dropped);
    u8 sign = __builtin_bit_cast(u32, x) >> 24 & 0x80;
    if constexpr (specials == negative_zero)
      return !__builtin_isfinite(x) ? 0x80 : code ? sign | code : 0;
    u8 special = specials == ieee && x == x ? last_code + 1 : 0x7f;
    return sign | (__builtin_isfinite(x) ? code : special);
  }

  // Decodes to float16, which holds every value: moves the fields, then multiplies to fix the bias.
  static TL_DEVICE Lanes<_Float16, 2> decode(Halves pair) {
    if constexpr (specials == ieee) return as<_Float16, 2>(pair);
    constexpr u32 both = 0x10001;
    u32 code = word(pair), scale = ((30 - bias) << 10) * both;
    u32 bits = mantissa == 3 ? word(as<short, 2>(code) >> 1) & 0xbfff * both : code;
    if constexpr (bias > 15) { // The top exponent is a number here, but not in float16.
      u32 is_top = if_zero<0x400>(~bits & 0x7c00 * both);
      bits -= is_top, scale += is_top;
    }
    u32 is_nan = if_zero<0xff>(specials == all_ones ? ~code & 0x7f00 * both : code ^ 0x8000 * both);
    return as<_Float16, 2>(word(as<_Float16, 2>(bits) * as<_Float16, 2>(scale)) | is_nan << 8);
  }

  // Gives `flag` in each half that is 0, with no packed compare. Others must be at least `flag`.
  template <u16 flag> static TL_DEVICE u32 if_zero(u32 halves) {
    return word(__builtin_elementwise_sub_sat(Halves(flag), as<u16, 2>(halves)));
  }

  template <class Pair> static TL_DEVICE u32 word(Pair pair) { return __builtin_bit_cast(u32, pair); }
};

template <class Format, class V> TL_DEVICE auto widen_float8(V x) { return Format::widen(x); }
template <class Format, class V> TL_DEVICE auto unpack_float8(V x) { return Format::widen(x); }
template <class Format, class V> TL_DEVICE auto narrow_float8(V x) {
  return Format::template narrow<true>(x);
}
template <class Format, class V> TL_DEVICE auto exact_float8(V x) {
  return Format::template narrow<false>(x);
}

} // namespace tl_mfma::num
