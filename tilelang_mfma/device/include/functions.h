// float32 functions without branches, for floats and for vectors of them. Each polynomial is a
// minimax fit, weighted by the result's last place, whose coefficients were rounded one at a time.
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

// Gives b^x times 2^shift, as 2^n 2^f with a whole n. `step` is just above log_b(2), and is a float
// whose `inverse` is one too, to 30 bits. So x - n step is exact, and f is rounded once. `excess` is
// inverse (step / log_b(2) - 1). Only n is clamped, so f carries infinities and NaNs through.
template <int shift, class V> TL_DEVICE V exponential(V x, float step, float inverse, float excess) {
  V n = each([](float a) { return __builtin_rintf(__builtin_amdgcn_fmed3f(a, -256, 256)); }, x * inverse);
  V f = mad(mad(n, -step, x), inverse, x * excess);
  return each([](float a, float k) { return __builtin_ldexpf(a, int(k) + shift); }, fast_exp2(f), n);
}

template <int shift = 0, class V> TL_DEVICE V exp(V x) {
  return exponential<shift>(x, 0x1.62e436p-1f, 0x1.71547p+0f, 0x1.93e11ep-22f);
}

template <class V> TL_DEVICE V exp10(V x) {
  return exponential<0>(x, 0x1.3441a8p-2f, 0x1.a93452p+1f, 0x1.3d2728p-16f);
}

// Gives log2(x) (high + low) + small. Both parts are positive, so an infinity stays one.
template <class V> TL_DEVICE V logarithm(V x, float high, float low, V small) {
  V y = fast_log2(x);
  return mad(y, high, mad(y, low, small));
}

template <class V> TL_DEVICE V scaled_logarithm(V x, float high, float low) {
  V scaled = x * if_below(x, least_normal, 0x1p32f, 1.0f);
  return logarithm(scaled, high, low, if_below(x, least_normal, -32 * (high + low), 0.0f));
}

constexpr float ln2_high = 0x1.62e42ep-1f, ln2_low = 0x1.efa39ep-25f;

template <class V> TL_DEVICE V log(V x) { return scaled_logarithm(x, ln2_high, ln2_low); }
template <class V> TL_DEVICE V log10(V x) { return scaled_logarithm(x, 0x1.344134p-2f, 0x1.09f7ap-26f); }

// Adds to log(u) what rounding u = 1 + x has lost, over u. Negating the bits inverts u well enough.
template <class V> TL_DEVICE V log1p(V x) {
#pragma clang fp reassociate(off)
  V u = 1.0f + x, lost = x - (u - 1.0f);
  auto invert = [](float a) { return __builtin_bit_cast(float, 0x7f000000 - __builtin_bit_cast(u32, a)); };
  return with_sign(logarithm(u, ln2_high, ln2_low, lesser(lost * each(invert, u), 0x1p-22f)), x);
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
  V z = x * x, p = polynomial(z, 1.0f, -0.33332923f, 0.13319637f, -0.052589364f, 0.01627078f);
  return with_sign(if_below(x, 0.5625f, x * p, far_tanh(magnitude(x * (2 * log2_e)))), x);
}

template <class V> TL_DEVICE V fast_tanh(V x) {
  return if_below(x, 0x1p-7f, x, far_tanh(x * (2 * log2_e)));
}

template <class V> TL_DEVICE V cosh(V x) {
  V h = exp<-1>(magnitude(x));
  return mad(fast_rcp(h), 0.25f, h);
}

template <class V> TL_DEVICE V sinh(V x) {
  V z = x * x, p = z * polynomial(z, 0.16666713f, 0.008330363f, 0.00020366345f);
  V h = exp<-1>(magnitude(x));
  return if_below(x, 1, mad(x, p, x), with_sign(mad(fast_rcp(h), -0.25f, h), x));
}

// Away from zero, the polynomial is log2(1 - erf |x|). It goes on falling to minus infinity.
template <class V> TL_DEVICE V erf(V x) {
  V near = polynomial(x * x, 0.1283791f, -0.37612045f, 0.11274758f, -0.026388256f, 0.0041826447f);
  V far = polynomial(magnitude(x), -0.0014765235f, -1.6207453f, -0.932002f, -0.13633257f,
                     0.024173744f, -0.0020345047f);
  return if_below(x, 0.75f, mad(x, near, x), with_sign(1.0f - fast_exp2(far), x));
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

// Works in float64, since y multiplies the logarithm's error. The series are Taylor's.
TL_DEVICE float pow(float x, float y) {
  constexpr double ln2 = 0.6931471805599453;
  double a = magnitude(x);
  int e = __builtin_amdgcn_frexp_exp(a * 0.7071067811865476);
  double m = __builtin_ldexp(a, -e), r = fast_rcp(float(m + 1));
  double s = (m - 1) * mad(mad(-r, m + 1, 1), r, r);
  double half_log = s * polynomial(s * s, 1.0, 1.0 / 3, 1.0 / 5, 1.0 / 7, 1.0 / 9, 1.0 / 11, 1.0 / 13);
  double t = y * mad(half_log, 2 / ln2, e), n = __builtin_rint(t);
  double p = polynomial((t - n) * ln2, 1.0, 1.0, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720,
                        1.0 / 5040, 1.0 / 40320, 1.0 / 362880);
  float inside = __builtin_ldexp(p, int(__builtin_amdgcn_fmed3f(n, -256, 256)));
  float rough = y * __builtin_log2f(magnitude(x)); // It settles zeros, infinities and NaNs.
  return signed_power(x, y, if_below(rough, 200, inside, fast_exp2(rough)));
}

} // namespace tl_mfma::num
