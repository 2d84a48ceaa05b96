// The functions that the compiler does not expand by itself, for float and double.
//
// ROCm takes these from its device library. Here each is an argument reduction followed by a
// Taylor series whose coefficients fold at compile time. Results agree with ROCm's to a few
// units in the last place; the instructions differ.
#pragma once

namespace prelude {

inline constexpr double kPi = 3.141592653589793, kLn2 = 0.6931471805599453;
inline constexpr double kLn10 = 2.302585092994046, kRootPi = 1.772453850905516;

template <class T> constexpr int by_width(int single, int twice) {
  return sizeof(T) == 4 ? single : twice;
}
constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

template <class T> PRELUDE_FN T abs(T x) { return __builtin_elementwise_abs(x); }
template <class T> PRELUDE_FN T rint(T x) { return __builtin_elementwise_rint(x); }
template <class T> PRELUDE_FN T root(T x) { return __builtin_elementwise_sqrt(x); }
template <class T> PRELUDE_FN T fma(T a, T b, T c) { return __builtin_elementwise_fma(a, b, c); }
template <class T> PRELUDE_FN T with_sign(T x, T of) {
  return __builtin_elementwise_copysign(x, of);
}

// Computes both values, where `?:` would branch around them.
template <class T> PRELUDE_FN T pick(bool first, T a, T b) { return first ? a : b; }

// The coefficient of x^k in each series.
constexpr double exp_term(int k) { return 1 / factorial(k); }
constexpr double expm1_term(int k) { return 1 / factorial(k + 1); }
constexpr double sin_term(int k) { return 1 / factorial(2 * k + 1); }
constexpr double cos_term(int k) { return 1 / factorial(2 * k); }
constexpr double atan_term(int k) { return 1.0 / (2 * k + 1); }
constexpr double erf_term(int k) { return atan_term(k) / factorial(k); }

template <double (*term)(int), int terms, int k = 0, class T> PRELUDE_FN T series(T x) {
  constexpr T coefficient = term(k);
  if constexpr (k + 1 == terms)
    return coefficient;
  else
    return fma(x, series<term, terms, k + 1>(x), coefficient);
}

template <class T> PRELUDE_FN T exp(T x) {
  if constexpr (sizeof(T) == 4) {
    return __builtin_expf(x);
  } else {
    x = x > 800 ? 800 : x < -800 ? -800 : x;
    T n = rint(x * (1 / kLn2));
    T r = fma(-n, 2.3190468138462996e-17, fma(-n, kLn2, x)); // ln 2 in two pieces
    return __builtin_ldexp(series<exp_term, 14>(r), x == x ? int(n) : 0);
  }
}

template <class T> PRELUDE_FN T exp2(T x) {
  T n = rint(x > 1100 ? 1100 : x < -1100 ? -1100 : x);
  return __builtin_ldexp(exp((x - n) * kLn2), x == x ? int(n) : 0);
}

template <class T> PRELUDE_FN T log(T x) {
  if constexpr (sizeof(T) == 4) {
    return __builtin_logf(x);
  } else {
    int e;
    T m = __builtin_frexp(x, &e);
    if (m < 0.7071067811865476)
      m *= 2, --e;
    T s = (m - 1) / (m + 1);
    T result = fma(T(e), kLn2, 2 * s * series<atan_term, 12>(s * s));
    return x == 0 ? -HUGE_VAL : x < 0 ? NAN : x == HUGE_VAL ? x : result;
  }
}

template <class T> PRELUDE_FN T log2(T x) {
  int e;
  return __builtin_frexp(x, &e) == 0.5 ? e - 1 : log(x) * (1 / kLn2);
}

template <class T> PRELUDE_FN T expm1(T x) {
  return pick(abs(x) < T(0.5), x * series<expm1_term, by_width<T>(8, 15)>(x), exp(x) - 1);
}

// x / (u - 1) undoes the rounding of u = 1 + x.
template <class T> PRELUDE_FN T log1p(T x) {
  T u = 1 + x;
  return pick((u == 1) | (u == T(INFINITY)), x, log(u) * (x / (u - 1)));
}

template <class T> PRELUDE_FN T cosh(T x) {
  T e = exp(abs(x) / 2);
  return e / 2 * e + T(0.5) / e / e;
}

template <class T> PRELUDE_FN T sinh(T x) {
  T e = exp(abs(x) / 2);
  return pick(abs(x) < 1, x * series<sin_term, by_width<T>(6, 10)>(x * x),
              with_sign(e / 2 * e - T(0.5) / e / e, x));
}

template <class T> PRELUDE_FN T tanh(T x) {
  T e = expm1(-2 * abs(x));
  return with_sign(e / (e + 2), x);
}

// Gives log(1 + t), or for a large x log(2x), with one logarithm.
template <class T> PRELUDE_FN T inverse_hyperbolic(T x, T t) {
  bool far = x > T(1e9);
  return log1p(pick(far, x, t)) + pick<T>(far, kLn2, 0);
}

template <class T> PRELUDE_FN T asinh(T x) {
  T a = abs(x);
  return with_sign(inverse_hyperbolic(a, a + a * a / (1 + root(1 + a * a))), x);
}

template <class T> PRELUDE_FN T acosh(T x) {
  T t = x - 1;
  return pick(t < 0, T(NAN), inverse_hyperbolic(x, t + root(t * (t + 2))));
}

template <class T> PRELUDE_FN T atanh(T x) {
  return with_sign(log1p(2 * abs(x) / (1 - abs(x))) / 2, x);
}

// sin(x + quarter turns). The reduction, in double, holds to 2^50; beyond it the result is NaN.
template <class T> PRELUDE_FN T turned_sin(T x, int quarters) {
  double n = rint(fma<double>(x, 2 / kPi, 0)); // The zero keeps the sign of sin(-0).
  T r = fma(-n, 6.123233995736766e-17, fma(-n, kPi / 2, double(x))); // pi/2 in two pieces
  int quadrant = int(__builtin_bit_cast(long long, n + 0x1.8p52)) + quarters;
  T y = pick(quadrant & 1, series<cos_term, by_width<T>(6, 10)>(-r * r),
             r * series<sin_term, by_width<T>(5, 9)>(-r * r));
  return pick(abs(x) < T(0x1p50), pick(quadrant & 2, -y, y), T(NAN));
}
template <class T> PRELUDE_FN T sin(T x) { return turned_sin(x, 0); }
template <class T> PRELUDE_FN T cos(T x) { return turned_sin(x, 1); }
template <class T> PRELUDE_FN T tan(T x) { return sin(x) / cos(x); }

template <class T> PRELUDE_FN T atan(T x) {
  T a = abs(x);
  bool far = a > T(2.414213562373095), near = a < T(0.414213562373095); // tan 3pi/8, tan pi/8
  T r = pick(near, a, pick<T>(far, -1, a - 1) / pick(far, a, a + 1));
  T base = pick<T>(near, 0, pick<T>(far, kPi / 2, kPi / 4));
  return with_sign(base + r * series<atan_term, by_width<T>(9, 20)>(-r * r), x);
}

template <class T> PRELUDE_FN T atan2(T y, T x) {
  T angle = atan(pick(abs(y) == abs(x), T(y != 0), abs(y / x)));
  return with_sign(__builtin_signbit(x) ? T(kPi) - angle : angle, y);
}
template <class T> PRELUDE_FN T asin(T x) { return atan2(x, root((1 - x) * (1 + x))); }
template <class T> PRELUDE_FN T acos(T x) { return atan2(root((1 - x) * (1 + x)), x); }

// Near zero the Taylor series; further out Laplace's continued fraction for 1 - erf.
template <class T> PRELUDE_FN T erf(T x) {
  T a = abs(x);
  if (!(a > T(1.5)))
    return x * T(2 / kRootPi) * series<erf_term, by_width<T>(15, 26)>(-x * x);
  a = a > 6 ? 6 : a;
  T above = a, below = 1;
  for (int k = by_width<T>(20, 90); k > 0; --k) {
    T next = fma(a, above, T(0.5) * k * below);
    below = above, above = next;
  }
  return with_sign(1 - exp(-a * a) * below / (above * T(kRootPi)), x);
}

// In double, since the logarithm's error is multiplied by y.
template <class T> PRELUDE_FN T pow(T x, T y) {
  bool whole = rint(y) == y, odd = whole && rint(y / 2) != y / 2;
  T size = abs(x) == 1 ? (x == 1 || y == y ? 1 : y) : exp2(y * log2(double(abs(x))));
  if (x < 0 && !whole && abs(x) != T(INFINITY))
    return NAN;
  return y == 0 ? 1 : odd ? with_sign(size, x) : size;
}

} // namespace prelude
