// E2M1 numbers one at a time, and E8M0 scales where no instruction applies them.
namespace tl_mfma::num {

// Decodes by moving the fields into a float16's, which leaves the number 2^14 too small.
TL_DEVICE float from_e2m1(unsigned code) {
  const unsigned short bits = (code & 7) << 9 | (code & 8) << 12;
  return float(__builtin_bit_cast(_Float16, bits)) * 0x1p14f;
}

// Rounds to nearest even, and saturates at 6. A NaN becomes 6, as in TileLang.
TL_DEVICE unsigned char to_e2m1(float x) {
  const float size = __builtin_fabsf(x);
  const int code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                   (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
  return x == x ? code | __builtin_bit_cast(unsigned, x) >> 31 << 3 : 7;
}

// Stores half of a byte. If it is Shared, another thread may set the other half meanwhile.
template <bool Shared> TL_DEVICE void set_nibble(void *address, int shift, unsigned code) {
  const auto byte = (unsigned char *)address;
  if constexpr (Shared) {
    __hip_atomic_fetch_and(byte, ~(15 << shift), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
    __hip_atomic_fetch_or(byte, code << shift, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  } else {
    *byte = (*byte & ~(15 << shift)) | code << shift;
  }
}

// Applies both scales at once, so that nothing overflows on the way.
TL_DEVICE float scaled(float x, int a, int b) {
  return (a == 255) | (b == 255) ? __builtin_nanf("") : __builtin_ldexpf(x, a + b - 254);
}

} // namespace tl_mfma::num
