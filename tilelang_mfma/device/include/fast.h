// The chip's own functions, which are good to an ulp and take denormals for zero, and what fast
// maths makes of them. `V` is float, or a vector of floats that gets packed instructions.
namespace tl_mfma::num {

// Applies a function of floats to each lane.
template <class F, class... V> TL_DEVICE float each(F f, float x, V... more) { return f(x, more...); }
template <class F, int n, class... V> TL_DEVICE Lanes<float, n> each(F f, Lanes<float, n> x, V... more) {
  return by_pairs<float, n>(
      [&](int i) { return lanes(f(x[i], more[i]...), f(x[i + 1], more[i + 1]...)); });
}

#define TL_MFMA_FAST(name, builtin)                                                                \
  template <class V> TL_DEVICE V name(V x) {                                                       \
    return each([](float a) { return __builtin_amdgcn_##builtin(a); }, x);                         \
  }
TL_MFMA_FAST(fast_exp2, exp2f)
TL_MFMA_FAST(fast_log2, logf)
TL_MFMA_FAST(fast_rcp, rcpf)
TL_MFMA_FAST(fast_sqrt, sqrtf)
TL_MFMA_FAST(fast_rsqrt, rsqf)
#undef TL_MFMA_FAST

constexpr float log2_e = 0x1.715476p+0f;

template <class V> TL_DEVICE V fast_exp(V x) { return fast_exp2(x * log2_e); }
template <class V> TL_DEVICE V fast_exp10(V x) { return fast_exp2(x * 0x1.a934fp+1f); }
template <class V> TL_DEVICE V fast_log(V x) { return fast_log2(x) * 0x1.62e43p-1f; }
template <class V> TL_DEVICE V fast_log10(V x) { return fast_log2(x) * 0x1.344136p-2f; }
template <class V> TL_DEVICE V fast_sigmoid(V x) { return fast_rcp(1.0f + fast_exp(-x)); }

} // namespace tl_mfma::num
