// Relaxed atomics over the whole device. As under hipcc, the compiler chooses between the chip's
// instruction and a compare-and-swap loop.
#pragma once

#define PRELUDE_ATOMIC(name, builtin)                                                              \
  template <class T> PRELUDE_FN T name(T *address, std::remove_cv_t<T> value) {                    \
    return builtin(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);                    \
  }
PRELUDE_ATOMIC(atomicAdd, __hip_atomic_fetch_add)
PRELUDE_ATOMIC(atomicSub, __hip_atomic_fetch_sub)
PRELUDE_ATOMIC(atomicMax, __hip_atomic_fetch_max)
PRELUDE_ATOMIC(atomicMin, __hip_atomic_fetch_min)
PRELUDE_ATOMIC(atomicAnd, __hip_atomic_fetch_and)
PRELUDE_ATOMIC(atomicOr, __hip_atomic_fetch_or)
PRELUDE_ATOMIC(atomicXor, __hip_atomic_fetch_xor)
PRELUDE_ATOMIC(atomicExch, __hip_atomic_exchange)
#undef PRELUDE_ATOMIC

template <class T>
PRELUDE_FN T atomicCAS(T *address, std::remove_cv_t<T> expected, std::remove_cv_t<T> value) {
  __hip_atomic_compare_exchange_strong(address, &expected, value, __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  return expected;
}

PRELUDE_FN hip_bfloat16 atomicAdd(hip_bfloat16 *address, hip_bfloat16 value) {
  __bf16 before = atomicAdd(reinterpret_cast<__bf16 *>(address), __builtin_bit_cast(__bf16, value));
  return __builtin_bit_cast(hip_bfloat16, before);
}
