// Atomics on any type of number. ROCm's own overloads leave out 8, 16 and signed 64 bits.
namespace tl_mfma::atomic {

template <class T> struct Native { using type = T; };
template <> struct Native<bfloat16_t> { using type = __bf16; };

// Hides a known zero. LLVM would make adding it a plain read, which the sanitizer takes for a race.
template <class N> TL_DEVICE N unless_known_zero(N operand) {
  if constexpr (__is_integral(N)) {
    if (__builtin_constant_p(operand) && operand == 0) {
      int zero = 0;
      asm("" : "+s"(zero));
      return zero;
    }
  }
  return operand;
}

#define TL_MFMA_ATOMIC(operation)                                                                  \
  template <class T, class V>                                                                      \
  TL_DEVICE T fetch_##operation(T *address, V value, int order = __ATOMIC_RELAXED) {               \
    using N = typename Native<T>::type;                                                            \
    const N operand = unless_known_zero(__builtin_bit_cast(N, static_cast<T>(value)));             \
    return __builtin_bit_cast(                                                                     \
        T, __hip_atomic_fetch_##operation((N *)address, operand, order, __HIP_MEMORY_SCOPE_AGENT)); \
  }
TL_MFMA_ATOMIC(add) TL_MFMA_ATOMIC(max) TL_MFMA_ATOMIC(min) TL_MFMA_ATOMIC(or)
#undef TL_MFMA_ATOMIC

template <int n, class T, class V>
TL_DEVICE void add_each(T *address, const V *values, int order = __ATOMIC_RELAXED) {
#pragma unroll
  for (int i = 0; i < n; ++i) fetch_add(address + i, values[i], order);
}

} // namespace tl_mfma::atomic
