// <math.h> for float and double.
#pragma once

#include "series.h"

// Defines namef(float), name(float) and name(double). They are templates so that a kernel pays
// only for those that it calls.
#define PRELUDE_MATHS_AS(name, Type, parameters, value)                                            \
  template <class T = Type> PRELUDE_FN Type name parameters { return value; }
#define PRELUDE_MATHS1(name, single, twice)                                                        \
  PRELUDE_MATHS_AS(name##f, float, (float x), single)                                              \
  PRELUDE_MATHS_AS(name, float, (float x), single)                                                 \
  PRELUDE_MATHS_AS(name, double, (double x), twice)
#define PRELUDE_MATHS2(name, single, twice)                                                        \
  PRELUDE_MATHS_AS(name##f, float, (float x, float y), single)                                     \
  PRELUDE_MATHS_AS(name, float, (float x, float y), single)                                        \
  PRELUDE_MATHS_AS(name, double, (double x, double y), twice)

// The compiler expands these, under ROCm too. exp2f and the logarithms guard against denormals.
#define PRELUDE_BUILTIN1(name) PRELUDE_MATHS1(name, __builtin_##name##f(x), __builtin_##name(x))
#define PRELUDE_BUILTIN2(name)                                                                     \
  PRELUDE_MATHS2(name, __builtin_##name##f(x, y), __builtin_##name(x, y))
PRELUDE_BUILTIN1(fabs) PRELUDE_BUILTIN1(floor) PRELUDE_BUILTIN1(ceil) PRELUDE_BUILTIN1(trunc)
PRELUDE_BUILTIN1(round) PRELUDE_BUILTIN1(rint) PRELUDE_BUILTIN1(nearbyint) PRELUDE_BUILTIN1(sqrt)
PRELUDE_BUILTIN2(fmax) PRELUDE_BUILTIN2(fmin) PRELUDE_BUILTIN2(fmod) PRELUDE_BUILTIN2(copysign)
PRELUDE_MATHS1(exp2, __builtin_exp2f(x), prelude::exp2<T>(x))
PRELUDE_MATHS1(exp10, __builtin_exp10f(x), prelude::pow<T>(10, x))
PRELUDE_MATHS1(log2, __builtin_log2f(x), prelude::log2<T>(x))
PRELUDE_MATHS1(log10, __builtin_log10f(x), prelude::log<T>(x) / prelude::kLn10)

#define PRELUDE_SERIES1(name) PRELUDE_MATHS1(name, prelude::name<T>(x), prelude::name<T>(x))
#define PRELUDE_SERIES2(name) PRELUDE_MATHS2(name, prelude::name<T>(x, y), prelude::name<T>(x, y))
PRELUDE_SERIES1(exp) PRELUDE_SERIES1(log) PRELUDE_SERIES1(expm1) PRELUDE_SERIES1(log1p)
PRELUDE_SERIES1(sin) PRELUDE_SERIES1(cos) PRELUDE_SERIES1(tan)
PRELUDE_SERIES1(asin) PRELUDE_SERIES1(acos) PRELUDE_SERIES1(atan)
PRELUDE_SERIES1(sinh) PRELUDE_SERIES1(cosh) PRELUDE_SERIES1(tanh)
PRELUDE_SERIES1(asinh) PRELUDE_SERIES1(acosh) PRELUDE_SERIES1(atanh)
PRELUDE_SERIES1(erf) PRELUDE_SERIES2(atan2) PRELUDE_SERIES2(pow)

PRELUDE_MATHS1(rsqrt,
               x < FLT_MIN ? __builtin_amdgcn_rsqf(x * 0x1p24f) * 0x1p12f : __builtin_amdgcn_rsqf(x),
               1 / __builtin_sqrt(x))
PRELUDE_MATHS2(hypot, __builtin_sqrt(double(x) * x + double(y) * y), __builtin_sqrt(x * x + y * y))
#undef PRELUDE_SERIES2
#undef PRELUDE_SERIES1
#undef PRELUDE_BUILTIN2
#undef PRELUDE_BUILTIN1
#undef PRELUDE_MATHS2
#undef PRELUDE_MATHS1
#undef PRELUDE_MATHS_AS

PRELUDE_FN float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
PRELUDE_FN float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
PRELUDE_FN double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
PRELUDE_FN float ldexpf(float x, int e) { return __builtin_ldexpf(x, e); }
PRELUDE_FN double ldexp(double x, int e) { return __builtin_ldexp(x, e); }
template <class T> PRELUDE_FN bool isnan(T x) { return x != x; }
template <class T> PRELUDE_FN bool isinf(T x) { return __builtin_isinf(double(x)); }
template <class T> PRELUDE_FN bool isfinite(T x) { return __builtin_isfinite(double(x)); }
template <class T> PRELUDE_FN bool signbit(T x) { return __builtin_signbit(x); }
template <class T> PRELUDE_FN T abs(T x) { return __builtin_elementwise_abs(x); }

// The fast forms go straight to the hardware's approximations.
PRELUDE_FN float __expf(float x) { return __builtin_amdgcn_exp2f(x * float(1 / prelude::kLn2)); }
PRELUDE_FN float __exp10f(float x) {
  return __builtin_amdgcn_exp2f(x * float(prelude::kLn10 / prelude::kLn2));
}
PRELUDE_FN float __log2f(float x) { return __builtin_amdgcn_logf(x); }
PRELUDE_FN float __logf(float x) { return __builtin_logf(x); }
PRELUDE_FN float __log10f(float x) { return __builtin_log10f(x); }
PRELUDE_FN float __sinf(float x) { return __builtin_sinf(x); }
PRELUDE_FN float __cosf(float x) { return __builtin_cosf(x); }
PRELUDE_FN float __tanf(float x) { return __sinf(x) * __builtin_amdgcn_rcpf(__cosf(x)); }
PRELUDE_FN float __fdividef(float x, float y) { return x / y; }
PRELUDE_FN float __frcp_rn(float x) { return 1 / x; }
PRELUDE_FN float __frsqrt_rn(float x) { return __builtin_amdgcn_rsqf(x); }
PRELUDE_FN float __fsqrt_rn(float x) { return __builtin_sqrtf(x); }
PRELUDE_FN float __fadd_rn(float x, float y) { return x + y; }
PRELUDE_FN float __fsub_rn(float x, float y) { return x - y; }
PRELUDE_FN float __fmul_rn(float x, float y) { return x * y; }
PRELUDE_FN float __fdiv_rn(float x, float y) { return x / y; }
PRELUDE_FN float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
PRELUDE_FN float __saturatef(float x) { return x < 0 ? 0 : x > 1 ? 1 : x; }

// Integers of unlike types meet as they do in arithmetic; floats ignore a NaN operand.
#define PRELUDE_EXTREME(name, beats)                                                               \
  template <class T> PRELUDE_FN T name(T a, T b) { return a beats b ? a : b; }                     \
  template <class A, class B, std::enable_if_t<!__is_same(A, B), int> = 0>                         \
  PRELUDE_FN auto name(A a, B b) { return name<decltype(a + b)>(a, b); }                           \
  PRELUDE_FN float name(float a, float b) { return __builtin_f##name##f(a, b); }                   \
  PRELUDE_FN double name(double a, double b) { return __builtin_f##name(a, b); }
PRELUDE_EXTREME(max, >)
PRELUDE_EXTREME(min, <)
#undef PRELUDE_EXTREME
