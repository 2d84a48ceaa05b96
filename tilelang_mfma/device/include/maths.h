// Functions of TileLang's that its HIP headers, or a compiler without ROCm, lack.
namespace tl_mfma::num {

template <int n, class T> TL_DEVICE T power(T x) {
  if constexpr (n == 1) return x;
  else if constexpr (n % 2) return power<n - 1>(x) * x;
  else return power<n / 2>(T(x * x));
}

TL_DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
TL_DEVICE double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }

// Multiplies and rounds, and never fuses with an addition.
template <class T> TL_DEVICE T unfused_mul(T a, T b) {
#pragma clang fp contract(off)
  return a * b;
}

// Gives a zero that LLVM cannot see, unless the divisor is a constant. It learns the size of LDS only
// after it has expanded divisions, and may hoist this and fold it.
template <class T> TL_DEVICE T opaque_zero(T divisor) {
  return __builtin_constant_p(divisor) ? 0 : __builtin_amdgcn_groupstaticsize();
}

template <class T> struct Bits { using type = int; };
template <> struct Bits<double> { using type = long long; };

template <class T> TL_DEVICE T next_after(T from, T to) {
  using Whole = typename Bits<T>::type;
  if (from != from || to != to) return from + to;
  if (from == to) return to;
  if (from == 0) return (to > 0 ? 1 : -1) * __builtin_bit_cast(T, Whole(1));
  return __builtin_bit_cast(T, __builtin_bit_cast(Whole, from) + ((from < to) == (from > 0) ? 1 : -1));
}

} // namespace tl_mfma::num
