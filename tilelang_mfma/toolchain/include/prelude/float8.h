// The four 8-bit floats. A chip converts its own kind by instruction, and the other in software.
#pragma once

using __hip_fp8_storage_t = unsigned char;
enum __hip_fp8_interpretation_t { __HIP_E4M3, __HIP_E5M2, __HIP_E4M3_FNUZ, __HIP_E5M2_FNUZ };
enum __hip_saturation_t { __HIP_NOSAT, __HIP_SATFINITE };

namespace prelude {

struct Fp8 {
  bool e4, fnuz;
  constexpr Fp8(__hip_fp8_interpretation_t kind) : e4(kind % 2 == 0), fnuz(kind > __HIP_E5M2) {}

  constexpr int mantissa() const { return e4 ? 3 : 2; }
  constexpr int bias() const { return (e4 ? 7 : 15) + fnuz; }
  constexpr float largest() const { return !e4 ? 57344 : fnuz ? 240 : 448; }
  constexpr unsigned largest_code() const { return fnuz ? 0x7f : e4 ? 0x7e : 0x7b; }
  constexpr bool has_infinity() const { return !e4 && !fnuz; }

  PRELUDE_FN unsigned encode(float x, bool saturate) const {
    bool finite = __builtin_isfinite(x);
    if (saturate && finite)
      x = __builtin_amdgcn_fmed3f(x, largest(), -largest());
#if defined(__gfx942__) || defined(__gfx950__)
    if (native())
      return 0xff & (e4 ? __builtin_amdgcn_cvt_pk_fp8_f32(x, x, 0, false)
                        : __builtin_amdgcn_cvt_pk_bf8_f32(x, x, 0, false));
#endif
    // Count steps of the spacing at x, then add the codes of the binades below.
    unsigned bits = __float_as_uint(x), sign = bits >> 31 << 7;
    int binade = ::max(int(bits >> 23 & 0xff) - 127, 1 - bias());
    float steps = __builtin_rintf(__builtin_ldexpf(__builtin_fabsf(x), mantissa() - binade));
    unsigned code = finite ? unsigned(steps) + ((binade + bias() - 1) << mantissa()) : 0xff;
    if (code > largest_code())
      return fnuz ? 0x80 : sign | (has_infinity() && x == x ? 0x7c : 0x7f);
    return fnuz && code == 0 ? 0 : sign | code;
  }

  PRELUDE_FN float decode(unsigned byte) const {
#if defined(__gfx942__) || defined(__gfx950__)
    if (native())
      return e4 ? __builtin_amdgcn_cvt_f32_fp8(byte, 0) : __builtin_amdgcn_cvt_f32_bf8(byte, 0);
#endif
    unsigned code = byte & 0x7f;
    int binade = ::max(int(code >> mantissa()), 1);
    float steps = code - ((binade - 1) << mantissa());
    float size = __builtin_ldexpf(steps, binade - bias() - mantissa());
    if (fnuz ? byte == 0x80 : code > largest_code())
      size = has_infinity() && code == 0x7c ? INFINITY : NAN;
    return byte & 0x80 ? -size : size;
  }

private:
#ifdef __gfx950__
  constexpr bool native() const { return !fnuz; }
#else
  constexpr bool native() const { return fnuz; }
#endif
};

template <__hip_fp8_interpretation_t kind> struct Fp8x1 {
  __hip_fp8_storage_t __x;
  Fp8x1() = default;
  PRELUDE_FN Fp8x1(float x) : __x(Fp8(kind).encode(x, true)) {}
  PRELUDE_FN operator float() const { return Fp8(kind).decode(__x); }
};

template <__hip_fp8_interpretation_t kind, class Word> struct Fp8Pack {
  using Floats = HIP_vector_type<float, sizeof(Word)>;
  Word __x;
  Fp8Pack() = default;
  PRELUDE_FN Fp8Pack(Floats x) : __x(0) {
    for (unsigned i = 0; i < sizeof(Word); ++i)
      __x |= Fp8(kind).encode(x[i], true) << 8 * i;
  }
  PRELUDE_FN operator Floats() const {
    Floats x;
    for (unsigned i = 0; i < sizeof(Word); ++i)
      x[i] = Fp8(kind).decode(__x >> 8 * i & 0xff);
    return x;
  }
};

} // namespace prelude

#define PRELUDE_FP8(name, kind)                                                                    \
  using __hip_fp8_##name = prelude::Fp8x1<kind>;                                                   \
  using __hip_fp8x2_##name = prelude::Fp8Pack<kind, uint16_t>;                                     \
  using __hip_fp8x4_##name = prelude::Fp8Pack<kind, uint32_t>;
PRELUDE_FP8(e4m3, __HIP_E4M3)
PRELUDE_FP8(e5m2, __HIP_E5M2)
PRELUDE_FP8(e4m3_fnuz, __HIP_E4M3_FNUZ)
PRELUDE_FP8(e5m2_fnuz, __HIP_E5M2_FNUZ)
#undef PRELUDE_FP8

PRELUDE_FN __hip_fp8_storage_t __hip_cvt_float_to_fp8(float x, __hip_saturation_t saturation,
                                                      __hip_fp8_interpretation_t kind) {
  return prelude::Fp8(kind).encode(x, saturation == __HIP_SATFINITE);
}
