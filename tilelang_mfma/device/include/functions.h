// float32 functions without branches, for floats and for vectors of them. Each float32
// polynomial is a minimax fit to the result's error, whose coefficients were rounded one at a time.
// The functions that work in float64 use Taylor series.
namespace tl_mfma::num {

template <class V, class B, class C> TL_DEVICE V mad(V a, B b, C c) {
  return __builtin_elementwise_fma(a, V(b), V(c));
}

// Takes the coefficients from the constant term up.
template <class V, class C, class... More> TL_DEVICE V polynomial(V x, C first, More... more) {
  if constexpr (sizeof...(more) == 0) return V(first);
  else return mad(x, polynomial(x, more...), first);
}

template <class V> TL_DEVICE V magnitude(V x) { return __builtin_elementwise_abs(x); }
template <class V> TL_DEVICE V with_sign(V x, V of) { return __builtin_elementwise_copysign(x, of); }

// Gives the lesser, or the one that is not a NaN.
template <class V, class B> TL_DEVICE V lesser(V a, B b) {
  return each([](float x, float y) { return __builtin_fminf(x, y); }, a, V(b));
}

// Gives `near` where |x| < limit, and `far` elsewhere and for a NaN.
template <class V, class A> TL_DEVICE V if_below(V x, float limit, A near, A far) {
  return each([=](float a, float b, float c) { return __builtin_fabsf(a) < limit ? b : c; }, x,
              V(near), V(far));
}

constexpr float least_normal = 0x1p-126f;

constexpr float ln2_high = 0x1.62e42ep-1f, ln2_low = 0x1.efa39ep-25f;
constexpr double ln2 = 0.6931471805599453;

// Rounds a power's exponent to a whole number, and clamps it well beyond float32's.
TL_DEVICE float whole_exponent(float x) { return __builtin_rintf(__builtin_amdgcn_fmed3f(x, -256, 256)); }

// Gives b^x as 2^n 2^f. `step` is just above log_b(2), and is a float whose `inverse` is one too, to
// 30 bits. So x - n step is exact, and f is rounded once. `excess` is inverse (step / log_b(2) - 1).
// Only n is clamped, so f carries infinities and NaNs through.
template <class V> TL_DEVICE V exponential(V x, float step, float inverse, float excess) {
  V n = each([](float a) { return whole_exponent(a); }, x * inverse);
  V f = mad(mad(n, -step, x), inverse, x * excess);
  return each([](float a, float k) { return __builtin_ldexpf(a, int(k)); }, fast_exp2(f), n);
}

template <class V> TL_DEVICE V exp(V x) { return exponential(x, 0x1.62e436p-1f, 0x1.71547p+0f, 0x1.93e11ep-22f); }
template <class V> TL_DEVICE V exp10(V x) { return exponential(x, 0x1.3441a8p-2f, 0x1.a93452p+1f, 0x1.3d2728p-16f); }

// Gives log2(x) (high + low). Both parts are positive, so an infinity stays one.
template <class V> TL_DEVICE V logarithm(V x, float high, float low) {
  V y = fast_log2(x * if_below(x, least_normal, 0x1p32f, 1.0f));
  return mad(y, high, mad(y, low, if_below(x, least_normal, -32 * (high + low), 0.0f)));
}

template <class V> TL_DEVICE V log(V x) { return logarithm(x, ln2_high, ln2_low); }
template <class V> TL_DEVICE V log10(V x) { return logarithm(x, 0x1.344134p-2f, 0x1.09f7ap-26f); }

// Gives log(x + one) in float64, where `one` is 0 or 1, from so many terms of atanh's series.
template <int terms> TL_DEVICE double wide_log(double x, double one) {
#pragma clang fp reassociate(off)
  int e = __builtin_amdgcn_frexp_exp((x + one) * 0.7071067811865476);
  double t = __builtin_ldexp(x, -e) + (__builtin_ldexp(one, -e) - 1), r = fast_rcp(float(t + 2));
  double s = t * mad(mad(-r, t + 2, 1), r, r), sum = 2.0 / (2 * terms - 1);
#pragma unroll
  for (int k = terms - 2; k >= 0; --k) sum = mad(sum, s * s, 2.0 / (2 * k + 1));
  return mad(s, sum, e * ln2);
}

TL_DEVICE float log1p(float x) {
  float rough = fast_log2(1 + x); // It settles infinities and NaNs.
  return if_below(rough, 200, with_sign(float(wide_log<5>(x, 1)), x), rough);
}

// Adds to log(u) what rounding u = 1 + x has lost, over u. Negating the bits inverts u well enough.
template <class V> TL_DEVICE V fast_log1p(V x) {
#pragma clang fp reassociate(off)
  auto invert = [](float a) { return __builtin_bit_cast(float, 0x7f000000 - __builtin_bit_cast(u32, a)); };
  V u = 1.0f + x, lost = x - (u - 1.0f);
  return mad(fast_log2(u), float(ln2), lesser(lost * each(invert, u), 0x1p-22f));
}

template <class V> TL_DEVICE V rsqrt(V x) {
  V scale = if_below(x, least_normal, 0x1p12f, 1.0f);
  return fast_rsqrt(x * scale * scale) * scale;
}

// Corrects r, a rough 1 / (1 + g), by one Newton step. That also makes up for the rounding of g's
// exponent: g (1 + c) is e^-x. The quarters keep denormal results. At either end the step is a NaN.
template <class V> TL_DEVICE V sigmoid(V x) {
  V p = x * -log2_e, g = fast_exp2(p), c = mad(p, -ln2_low, mad(p, -ln2_high, -x));
  V r = fast_rcp(mad(g, 0.25f, 0.25f)) * 0.25f, rest = 1.0f - r;
  return mad(r, lesser(mad(-rest, c, mad(-g, r, rest)), rest), r);
}

// Loses digits near zero, where it cancels.
template <class V> TL_DEVICE V far_tanh(V x) {
  return mad(fast_rcp(fast_exp2(x) + 1.0f), -2.0f, 1.0f);
}

template <class V> TL_DEVICE V tanh(V x) {
  V near = polynomial(x * x, 1.0f, -0.333333f, 0.13332394f, -0.053882767f, 0.021494918f,
                      -0.007957669f, 0.0023092935f, -0.00036057498f);
  return with_sign(if_below(x, 1, x * near, far_tanh(magnitude(x * (2 * log2_e)))), x);
}

template <class V> TL_DEVICE V fast_tanh(V x) {
  return if_below(x, 0x1p-7f, x, far_tanh(x * (2 * log2_e)));
}

// Gives sinh or cosh of x = n log(2) + f by their addition formulas, in float64.
template <bool is_sinh> TL_DEVICE float hyperbolic(float x) {
  float n = whole_exponent(x * log2_e);
  double f = mad(double(n), -ln2, x);
  double even = polynomial(f * f, 1.0, 1.0 / 2, 1.0 / 24, 1.0 / 720, 1.0 / 40320);
  double odd = f * polynomial(f * f, 1.0, 1.0 / 6, 1.0 / 120, 1.0 / 5040);
  double up = __builtin_ldexp(0.5, int(n)), down = __builtin_ldexp(0.5, -int(n));
  return mad(up + down, is_sinh ? odd : even, (up - down) * (is_sinh ? even : odd));
}

TL_DEVICE float sinh(float x) { return with_sign(hyperbolic<true>(x), x); }
TL_DEVICE float cosh(float x) { return hyperbolic<false>(x); }

// Away from zero, the polynomial is log2(1 - erf |x|). It goes on falling to minus infinity.
template <class V> TL_DEVICE V erf(V x) {
  V near = polynomial(x * x, 0.12837915f, -0.37612492f, 0.1128174f, -0.026762191f, 0.0049849055f,
                      -0.000594214f);
  V far = polynomial(magnitude(x), -0.0031051312f, -1.61469f, -0.9407848f, -0.13013002f,
                     0.022043567f, -0.0017501615f);
  return if_below(x, 0.9375f, mad(x, near, x), with_sign(1.0f - fast_exp2(far), x));
}

template <class V> TL_DEVICE V fast_erf(V x) {
  V a = magnitude(x);
  V far = a * polynomial(a, -1.6279082f, -0.9183763f, -0.1489373f, 0.029797547f, -0.0029961744f);
  return if_below(x, 0x1p-7f, x * 1.1283792f, with_sign(1.0f - fast_exp2(far), x));
}

// Gives x^y from size = |x|^y, with C's signs and special cases.
TL_DEVICE float signed_power(float x, float y, float size) {
  bool whole = __builtin_truncf(y) == y, odd = whole & (__builtin_truncf(y / 2) != y / 2);
  size = (y == 0) | (x == 1) | ((x == -1) & whole) ? 1 : size;
  size = (x < 0) & !whole & !__builtin_isinf(x) ? __builtin_nanf("") : size;
  return with_sign(size, odd ? x : 1.0f);
}

TL_DEVICE float fast_pow(float x, float y) {
  return signed_power(x, y, fast_exp2(y * fast_log2(magnitude(x))));
}

// Works in float64, since y multiplies the logarithm's error.
TL_DEVICE float pow(float x, float y) {
  double t = y * wide_log<7>(magnitude(x), 0);
  float n = whole_exponent(float(t) * log2_e);
  double p = polynomial(mad(double(n), -ln2, t), 1.0, 1.0, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120,
                        1.0 / 720, 1.0 / 5040, 1.0 / 40320, 1.0 / 362880);
  float inside = __builtin_ldexp(p, int(n));
  float rough = y * __builtin_log2f(magnitude(x)); // It settles zeros, infinities and NaNs.
  return signed_power(x, y, if_below(rough, 200, inside, fast_exp2(rough)));
}

} // namespace tl_mfma::num
