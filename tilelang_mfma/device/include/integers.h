// Small integers to floats. Written into the mantissa of a power of two whose last place is 1,
// an integer is that power plus itself, so one packed subtraction converts two of them, and
// takes away a whole-numbered zero point as well. Every step is exact.
namespace tl_mfma::num {

// Computes float16(q) - zero, for a q that fits a signed or an unsigned byte.
template <bool is_signed, class T, int n>
TL_DEVICE Lanes<_Float16, n> bytes_to_f16(Lanes<T, n> q, Lanes<_Float16, n> zero) {
  constexpr u16 power = is_signed ? 0x6480 : 0x6400; // 1024, and 128 more to lift the negatives.
  auto biased = by_pairs<_Float16, n>([&](int i) {
    auto apart = to<u16>(lanes(u8(q[i]), u8(q[i + 1])));
    return (sizeof(T) == 1 ? spread<false>(to<u8>(q), i) : apart) ^ power;
  });
  return biased - (zero + __builtin_bit_cast(_Float16, power));
}

// Computes float16(word >> shift & (1 << bits) - 1) - zero, for fields of at most 4 bits.
template <int bits, class W, class S, int n>
TL_DEVICE Lanes<_Float16, n> fields_to_f16(Lanes<W, n> word, Lanes<S, n> shift,
                                           Lanes<_Float16, n> zero) {
  constexpr u32 mask = (1 << bits) - 1;
  return by_pairs<_Float16, n>([&](int i) {
    auto zeros = lanes(zero[i], zero[i + 1]);
    bool adjacent = (word[i] == word[i + 1]) & (shift[i] + bits == shift[i + 1]);
    if (!__builtin_constant_p(adjacent) || !adjacent)
      return bytes_to_f16<false>(
          lanes(word[i] >> shift[i] & mask, word[i + 1] >> shift[i + 1] & mask), zeros);
    // Both halves get the byte with the two fields. The upper field stays where it is, under a
    // smaller power of two.
    constexpr u32 powers = 0x6400 | (0x6400 - (bits << 10)) << 16;
    u32 byte = u32(shift[i]) / 8, aligned = word[i] >> u32(shift[i]) % 8;
    u32 twice = __builtin_amdgcn_perm(powers, aligned, 0x07000500 + byte * 0x10001);
    auto biased = as<_Float16, 2>(twice & (0xff00ff00 | mask | mask << (16 + bits)));
    return biased - (zeros + as<_Float16, 2>(powers));
  });
}

// Computes float(word >> shift & (1 << bits) - 1). The chip converts any byte of a register in one
// instruction, so one mask serves four fields.
template <int bits, class W, class S> TL_DEVICE float field_to_f32(W word, S shift) {
  constexpr u32 mask = (1 << bits) - 1;
  if (sizeof word < 4 || !__builtin_constant_p(shift)) return u8(word >> shift & mask);
  u32 four = word >> shift % 8 & mask * 0x01010101;
  asm("" : "+v"(four)); // Or the optimiser goes back to a mask for each.
  return u8(four >> shift / 8 * 8);
}

template <int bits, class W, class S, int n>
TL_DEVICE Lanes<float, n> fields_to_f32(Lanes<W, n> word, Lanes<S, n> shift) {
  return by_pairs<float, n>([&](int i) {
    return lanes(field_to_f32<bits>(word[i], shift[i]),
                 field_to_f32<bits>(word[i + 1], shift[i + 1]));
  });
}

} // namespace tl_mfma::num
