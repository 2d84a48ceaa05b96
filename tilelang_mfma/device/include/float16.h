// float32 to and from the two 16-bit floats, to nearest even and without branches.
namespace tl_mfma::num {

// Narrows values that float16 holds exactly.
template <int n> TL_DEVICE Lanes<_Float16, n> exact_f16(Lanes<float, n> x) {
#ifdef __gfx950__
  return to<_Float16>(x);
#else
  // The only packed conversion here rounds toward zero.
  return by_pairs<_Float16, n>([&](int i) { return __builtin_amdgcn_cvt_pkrtz(x[i], x[i + 1]); });
#endif
}

#define TL_MFMA_EXTREME(name)                                                                      \
  TL_DEVICE _Float16 name##_f16(_Float16 a, _Float16 b) { return __builtin_f##name##f16(a, b); }   \
  template <int n> TL_DEVICE auto name##_f16(Lanes<_Float16, n> a, Lanes<_Float16, n> b) {         \
    return __builtin_elementwise_##name(a, b);                                                     \
  }
TL_MFMA_EXTREME(min)
TL_MFMA_EXTREME(max)
#undef TL_MFMA_EXTREME

template <int n> TL_DEVICE Lanes<float, n> widen_bf16(Lanes<u16, n> x) {
  return as<float, n>(to<u32>(x) << 16);
}

TL_DEVICE float widen_bf16(bfloat16_t x) { return widen_bf16(lanes(x))[0]; }

// Rounds to bfloat16, and leaves the result in the high half of a word.
template <Known known> TL_DEVICE u32 high_half(float x) {
  u32 bits = __builtin_bit_cast(u32, x);
  if constexpr (known == exact) return bits;
#ifdef __gfx950__
  return __builtin_bit_cast(u32, to<__bf16>(lanes(0.0f, x)));
#else
  // The sum could carry a NaN's payload into its sign, or drop all of it.
  u32 rounded = bits + 0x7fff + (bits >> 16 & 1);
  return known == short_nans || x == x ? rounded : 0x7fff0000;
#endif
}

template <Known known> TL_DEVICE bfloat16_t narrow_bf16(float x) {
  return __builtin_bit_cast(bfloat16_t, u16(high_half<known>(x) >> 16));
}

template <Known known, int n> TL_DEVICE Lanes<u16, n> narrow_bf16(Lanes<float, n> x) {
  return by_pairs<u16, n>([&](int i) {
#ifdef __gfx950__
    return to<__bf16>(lanes(x[i], x[i + 1]));
#else
    return __builtin_amdgcn_perm(high_half<known>(x[i + 1]), high_half<known>(x[i]), 0x07060302);
#endif
  });
}

// Narrows, then widens.
template <Known known> TL_DEVICE float round_bf16(float x) {
#ifdef __gfx950__
  return __builtin_bit_cast(float, high_half<known>(x));
#else
  return __builtin_bit_cast(float, high_half<known>(x) & 0xffff0000);
#endif
}

template <Known known, int n> TL_DEVICE Lanes<float, n> round_bf16(Lanes<float, n> x) {
  return by_pairs<float, n>(
      [&](int i) { return lanes(round_bf16<known>(x[i]), round_bf16<known>(x[i + 1])); });
}

template <class V> TL_DEVICE auto exact_bf16(V x) { return narrow_bf16<exact>(x); }

} // namespace tl_mfma::num
