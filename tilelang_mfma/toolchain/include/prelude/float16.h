// __half and hip_bfloat16. TileLang's own float16 is the compiler's _Float16; it names __half
// only to reach the members of a packed pair.
#pragma once

struct __half {
  _Float16 data;
  __half() = default;
  template <class T, std::enable_if_t<__is_arithmetic(T), int> = 0>
  constexpr __half(T value) : data(value) {}
  constexpr operator _Float16() const { return data; }
};

#define PRELUDE_HALF_OPERATOR(Result, op)                                                          \
  PRELUDE_FN Result operator op(__half a, __half b) { return a.data op b.data; }
PRELUDE_HALF_OPERATOR(__half, +) PRELUDE_HALF_OPERATOR(__half, -) PRELUDE_HALF_OPERATOR(__half, *)
PRELUDE_HALF_OPERATOR(__half, /) PRELUDE_HALF_OPERATOR(bool, ==) PRELUDE_HALF_OPERATOR(bool, !=)
PRELUDE_HALF_OPERATOR(bool, <) PRELUDE_HALF_OPERATOR(bool, <=) PRELUDE_HALF_OPERATOR(bool, >)
PRELUDE_HALF_OPERATOR(bool, >=)
#undef PRELUDE_HALF_OPERATOR
PRELUDE_FN __half operator-(__half a) { return -a.data; }

struct alignas(4) __half2 {
  __half x, y;
};
using half = __half;
using half2 = __half2;

struct hip_bfloat16 {
  uint16_t data;
  hip_bfloat16() = default;
  PRELUDE_FN explicit hip_bfloat16(float value) : data(narrow(__float_as_uint(value))) {}
  PRELUDE_FN operator float() const { return __uint_as_float(uint32_t(data) << 16); }
  PRELUDE_FN hip_bfloat16 &operator=(float value) { return *this = hip_bfloat16(value); }

private:
  // To nearest, ties to even. ROCm branches here on every element, so this does too.
  static __device__ uint16_t narrow(uint32_t bits) {
    constexpr uint32_t exponent = 0x7f800000, last_kept = 0x10000;
    if ((bits & exponent) != exponent)
      bits += last_kept / 2 - 1 + (bits >> 16 & 1);
    else if (bits % last_kept)
      bits |= last_kept; // A NaN stays one.
    return bits >> 16;
  }
};

PRELUDE_FN hip_bfloat16 operator-(hip_bfloat16 a) { return a.data ^= 0x8000, a; }
#define PRELUDE_BF16_OPERATOR(op)                                                                  \
  PRELUDE_FN hip_bfloat16 operator op(hip_bfloat16 a, hip_bfloat16 b) {                            \
    return hip_bfloat16(float(a) op float(b));                                                     \
  }                                                                                                \
  PRELUDE_FN hip_bfloat16 &operator op##=(hip_bfloat16 &a, hip_bfloat16 b) { return a = a op b; }
PRELUDE_BF16_OPERATOR(+) PRELUDE_BF16_OPERATOR(-) PRELUDE_BF16_OPERATOR(*) PRELUDE_BF16_OPERATOR(/)
#undef PRELUDE_BF16_OPERATOR

PRELUDE_FN float __half2float(__half x) { return x.data; }
PRELUDE_FN __half __float2half(float x) { return x; }
PRELUDE_REINTERPRET(__half_as_ushort, __half, unsigned short)
PRELUDE_REINTERPRET(__ushort_as_half, unsigned short, __half)
#undef PRELUDE_REINTERPRET

// h<name> for the 16-bit types: through float, but for the forms below that the chip has in half.
#define PRELUDE_THROUGH_FLOAT(name)                                                                \
  template <class T, class... More> PRELUDE_FN T h##name(T x, More... more) {                      \
    return T(name##f(float(x), float(more)...));                                                   \
  }
#define PRELUDE_IN_HALF(name, value)                                                               \
  PRELUDE_THROUGH_FLOAT(name)                                                                      \
  PRELUDE_FN _Float16 h##name(_Float16 x) { return value; }
PRELUDE_IN_HALF(floor, __builtin_floorf16(x))
PRELUDE_IN_HALF(ceil, __builtin_ceilf16(x))
PRELUDE_IN_HALF(trunc, __builtin_truncf16(x))
PRELUDE_IN_HALF(rint, __builtin_rintf16(x))
PRELUDE_IN_HALF(exp2, __builtin_exp2f16(x))
PRELUDE_IN_HALF(log2, __builtin_log2f16(x))
PRELUDE_IN_HALF(exp, __expf(x))
PRELUDE_IN_HALF(exp10, __exp10f(x))
PRELUDE_IN_HALF(log, __log2f(x) * float(prelude::kLn2))
PRELUDE_IN_HALF(log10, __log2f(x) * float(prelude::kLn2 / prelude::kLn10))
PRELUDE_THROUGH_FLOAT(nearbyint) PRELUDE_THROUGH_FLOAT(rsqrt) PRELUDE_THROUGH_FLOAT(fmod)
PRELUDE_THROUGH_FLOAT(sin) PRELUDE_THROUGH_FLOAT(cos) PRELUDE_THROUGH_FLOAT(tan)
PRELUDE_THROUGH_FLOAT(sinh) PRELUDE_THROUGH_FLOAT(cosh) PRELUDE_THROUGH_FLOAT(tanh)
PRELUDE_THROUGH_FLOAT(atan) PRELUDE_THROUGH_FLOAT(erf)
#undef PRELUDE_IN_HALF
#undef PRELUDE_THROUGH_FLOAT

// TileLang maps hsqrt and hpow to these two of the device library. The exponent is an integer.
PRELUDE_FN _Float16 __ocml_sqrt_f16(_Float16 x) { return __builtin_sqrtf16(x); }
template <class T = float> PRELUDE_FN _Float16 __ocml_pown_f16(_Float16 x, int n) {
  return prelude::pow<T>(x, n);
}
