// What the lowered GEMMs call. A register array comes as an untyped pointer and an offset in
// elements, which is a constant once loops are unrolled. LDS addresses are in bytes.
namespace tl_mfma {

template <class T, int N> struct VectorOf { typedef T type __attribute__((ext_vector_type(N))); };
template <class T> struct VectorOf<T, 1> { typedef T type; };
template <class T, int N> using Vector = typename VectorOf<T, N>::type;

template <int Bytes> struct BitsOf { typedef Vector<unsigned int, Bytes / 4> type; };
template <> struct BitsOf<2> { typedef unsigned short type; };
template <> struct BitsOf<1> { typedef unsigned char type; };
template <int Bytes> using Bits = typename BitsOf<Bytes>::type;

// Count elements of Size bytes, Stride apart in a register array.
template <int Size, int Count, int Stride> struct Slice {
  static constexpr int size = Size, bytes = Size * Count;
  // LLVM would leave an array in memory for one copy of, say, six bytes.
  static constexpr bool whole = Stride == 1 && (bytes % 4 == 0 || bytes == 2);
  static constexpr int pieces = whole ? 1 : Count, piece = bytes / pieces;

  // Not a loop: a kernel inlines thousands of these, and LLVM's time grows as the square of its loops.
  template <int ToStep, int FromStep, int I = 0> static TL_DEVICE void move(char *to, const char *from) {
    __builtin_memcpy(to + I * ToStep, from + I * FromStep, piece);
    if constexpr (I + 1 < pieces) move<ToStep, FromStep, I + 1>(to, from);
  }

  // What the slice does not fill is zero.
  template <class V> static TL_DEVICE V get(const void *array, int at) {
    V value = {};
    move<piece, Stride * Size>((char *)&value, (const char *)array + at * Size);
    return value;
  }

  template <class V> static TL_DEVICE void put(void *array, int at, V value) {
    move<Stride * Size, piece>((char *)array + at * Size, (const char *)&value);
  }
};

template <int Bytes> TL_DEVICE void copy_all(void *to, const void *from) { __builtin_memcpy(to, from, Bytes); }

// Copies to other registers at this point. LLVM would copy at the end of the iteration, and wait there
// for a load that has only just been issued. Joining loads of under a word would wait likewise.
template <int Bytes, int Loaded, int At = 0> TL_DEVICE void copy_now(void *to, const void *from) {
  typedef Slice<1, (Loaded < 4 ? Loaded : 4), 1> Word;
  const unsigned old = Word::template get<unsigned>(from, At);
  unsigned fresh = old;
  asm volatile("" : "+&v"(fresh) : "v"(old));
  Word::put(to, At, fresh);
  if constexpr (At + Word::bytes < Bytes) copy_now<Bytes, Loaded, At + Word::bytes>(to, from);
}

template <class S> TL_DEVICE void zero_unless(void *array, int at, bool keep) {
  typedef Vector<unsigned int, (S::bytes + 3) / 4> V;
  S::put(array, at, keep ? S::template get<V>(array, at) : V{});
}

// Keeps an accumulator alive here. If it is in AGPRs before and after a loop, it stays there throughout.
template <class S, bool InAgprs> TL_DEVICE void keep_accumulator(void *array, int at) {
  auto accumulator = S::template get<Vector<float, S::bytes / 4>>(array, at);
  if constexpr (InAgprs) asm volatile("" : "+a"(accumulator));
  else asm volatile("" : "+v"(accumulator));
  S::put(array, at, accumulator);
}

// Keeps this word of the array alive, so that it is computed before this point.
template <class T> TL_DEVICE void keep_alive(const T *array, int word) {
  asm volatile("" : : "v"(Slice<4, 1, 1>::get<int>(array, word)));
}

// Keeps an MFMA's result alive, or LLVM sinks it past any loop that follows, even one that it then
// unrolls. An annotation is a use that leaves no instruction; inline assembly would wait for the MFMA.
template <class T> TL_DEVICE void keep_mfma_alive(const T *array, int at) {
  __builtin_annotation(Slice<4, 1, 1>::get<int>(array + at, 0), "");
}

template <int Bytes> TL_DEVICE void clear(void *array) { __builtin_memset(array, 0, Bytes); }

#define TL_MFMA_LDS __attribute__((address_space(3)))

TL_DEVICE int lds_address(const void *lds) { return (int)(unsigned long long)(TL_MFMA_LDS char *)lds; }

// Adds, hidden from TileLang's simplifier, which would reassociate the sum.
TL_DEVICE int moved(int address, int distance) { return address + distance; }

// Subtracts, hidden from the simplifier, which assumes that a difference never wraps around.
template <class T, class U> TL_DEVICE T wrapped(T a, U b) { return a - b; }

// Adds the offset to the pointer, so that a constant stays in the instruction. Added to the integer,
// it is reassociated with loop-invariant terms, and costs an addition for each access.
TL_DEVICE TL_MFMA_LDS char *lds_pointer(int address, int offset) {
  return (TL_MFMA_LDS char *)(unsigned long long)(unsigned)address + offset;
}

template <class S> TL_DEVICE void lds_read(void *array, int at, int address, int offset = 0) {
  typedef Bits<S::bytes> __attribute__((may_alias)) V;
  S::put(array, at, (Bits<S::bytes>)*(TL_MFMA_LDS V *)lds_pointer(address, offset));
}

TL_DEVICE unsigned lds_word(const void *first) {
  typedef unsigned __attribute__((may_alias)) Word;
  return *(const Word *)first;
}

template <class S> TL_DEVICE void lds_write(const void *array, int at, int address, int offset = 0) {
  typedef Bits<S::bytes> __attribute__((may_alias)) V;
  *(TL_MFMA_LDS V *)lds_pointer(address, offset) = S::template get<Bits<S::bytes>>(array, at);
}

template <class S> TL_DEVICE void lds_read_transposed(void *array, int at, int address, int offset = 0) {
#ifdef __gfx950__
  if constexpr (S::size == 2)
    S::put(array, at, __builtin_amdgcn_ds_read_tr16_b64_v4i16((TL_MFMA_LDS Vector<short, 4> *)lds_pointer(address, offset)));
  else
    S::put(array, at, __builtin_amdgcn_ds_read_tr8_b64_v2i32((TL_MFMA_LDS Vector<int, 2> *)lds_pointer(address, offset)));
#endif
}

// These load and store vectors of a tensor, aligned only to their elements. One that is not `inside`
// reads as zero, without a branch, and is not stored.
#define TL_MFMA_GLOBAL __attribute__((address_space(1)))

static __device__ unsigned int zeros[4];

template <class S> TL_DEVICE void global_load(void *array, int at, const void *tensor, long long offset, bool inside) {
  typedef Bits<S::bytes> __attribute__((may_alias, aligned(S::size))) V;
  const auto element = (const TL_MFMA_GLOBAL char *)tensor + offset * S::size;
  S::put(array, at, (Bits<S::bytes>)*(const TL_MFMA_GLOBAL V *)(inside ? element : (const TL_MFMA_GLOBAL char *)zeros));
}

template <class S> TL_DEVICE void global_store(const void *array, int at, const void *tensor, long long offset, bool inside) {
  typedef Bits<S::bytes> __attribute__((may_alias, aligned(S::size))) V;
  if (inside) *(V *)((char *)tensor + offset * S::size) = S::template get<Bits<S::bytes>>(array, at);
}

// These move the part of a vector at column `start` that is within a row of `length`, in the lanes
// where it is `cut`. The load's branch is wave-uniform: a divergent one makes the compiler copy the
// accumulators of the loop around it.
template <class S> TL_DEVICE void global_load_part(void *array, int at, const void *tensor, long long offset, long long start, long long length, bool cut) {
  if (!__builtin_amdgcn_ballot_w64(cut)) return;
  unsigned __int128 bits = 0;
  constexpr int together = S::bytes <= 4 ? 4 : 1;
#pragma unroll together
  for (int i = S::bytes / S::size - 1; i >= 0; --i) {
    unsigned long long element = 0;
    global_load<Slice<S::size, 1, 1>>(&element, 0, tensor, offset + i, cut & (start + i >= 0) & (start + i < length));
    bits = bits << 8 * S::size | element;
  }
  S::put(array, at, bits | S::template get<unsigned __int128>(array, at));
}

template <class S> TL_DEVICE void global_store_part(const void *array, int at, const void *tensor, long long offset, long long start, long long length, bool cut) {
  if (!cut) return;
  typedef Bits<S::size> __attribute__((may_alias)) Element;
  auto bits = S::template get<unsigned __int128>(array, at);
#pragma nounroll
  for (int i = 0; i < S::bytes / S::size && start + i < length; ++i, bits >>= 8 * S::size)
    if (start + i >= 0) ((Element *)tensor)[offset + i] = Slice<S::size, 1, 1>::template get<Bits<S::size>>(&bits, 0);
}

// These address a tensor's row, or else a row of zeros, and load a vector up to 4096 bytes further on.
static __device__ const unsigned int zero_row[1024 + 4] = {};

template <int Size, class... B> TL_DEVICE long long row_address(const void *tensor, long long offset, B... inside) {
  long long address = (bool(inside) & ...) ? (long long)tensor + offset * Size : (long long)zero_row;
  asm volatile("" : "+v"(address));  // Computed now, which frees the row number's register.
  return address;
}

template <class S> TL_DEVICE void row_load(void *array, int at, long long address, int distance) {
  typedef Bits<S::bytes> __attribute__((may_alias, aligned(S::size))) V;
  S::put(array, at, (Bits<S::bytes>)*(const TL_MFMA_GLOBAL V *)((const TL_MFMA_GLOBAL char *)address + distance));
}

// Buffer loads. Whatever lies at or beyond `bytes` from the descriptor's base reads as zero.
typedef Vector<int, 4> Descriptor;

// Unlike `&&` and `?:`, these never become branches.
template <class... B> TL_DEVICE bool all(B... holds) { return (bool(holds) & ...); }

template <class... B> TL_DEVICE int if_all(int value, int otherwise, B... holds) {
  return all(holds...) ? value : otherwise;
}

template <bool KeepAlive>
TL_DEVICE void describe(void *descriptor, const void *tensor, long long byte_offset, int bytes) {
  const unsigned long long base = (unsigned long long)tensor + byte_offset;
  Descriptor words{
      (int)__builtin_amdgcn_readfirstlane((int)base),
      (int)__builtin_amdgcn_readfirstlane((int)(base >> 32)),
      (int)__builtin_amdgcn_readfirstlane(bytes), 0x00020000};
  if constexpr (KeepAlive) asm volatile("" : : "s"(words));
  Slice<4, 4, 1>::put(descriptor, 0, words);
}

template <int Bytes> struct RawBuffer;
#define TL_MFMA_BUFFER_LOAD(Bytes, Suffix) template <> struct RawBuffer<Bytes> { \
  static __device__ Bits<Bytes> load(Descriptor, int, int, int) __asm("llvm.amdgcn.raw.buffer.load." Suffix); };
TL_MFMA_BUFFER_LOAD(1, "i8")
TL_MFMA_BUFFER_LOAD(2, "i16")
TL_MFMA_BUFFER_LOAD(4, "i32")
TL_MFMA_BUFFER_LOAD(8, "v2i32")
TL_MFMA_BUFFER_LOAD(16, "v4i32")

template <class S> TL_DEVICE void buffer_load(void *array, int at, const void *descriptor, int offset) {
  const auto d = Slice<4, 4, 1>::get<Descriptor>(descriptor, 0);
  S::put(array, at, RawBuffer<S::bytes>::load(d, offset, 0, 0));
}

// Does as `global_load` for a tensor of under 2 GiB, with half of the arithmetic.
template <class S> TL_DEVICE void near_load(void *array, int at, const void *tensor, long long offset, bool inside) {
  const unsigned long long base = (unsigned long long)tensor;
  const Descriptor whole{(int)base, (int)(base >> 32), 0x7fffffff, 0x00020000};
  S::put(array, at, RawBuffer<S::bytes>::load(whole, inside ? (unsigned)offset * S::size : 1u << 31, 0, 0));
}

// Loads a whole wave's data straight into LDS from `address + Offset` on. It is assembly because the
// compiler would wait for the builtin before every LDS read, so `wait_vmcnt` must follow. `s_nop`
// gives M0 its wait state; the first load with a descriptor also gives five to a VALU that wrote it.
// With our prelude one of those is left to chance, as the toolchain adds any that are missing.
// The compiler sets M0: assembly that changed SCC would upset the order of the code around it.
template <int Bytes, int Offset, bool First>
TL_DEVICE void buffer_load_to_lds(int address, const void *descriptor, int offset) {
  const auto d = Slice<4, 4, 1>::get<Descriptor>(descriptor, 0);
#ifdef PRELUDE_FN
  constexpr int pause = 3;
#else
  constexpr int pause = 4;
#endif
#define TL_MFMA_DIRECT(Op) \
  asm volatile("s_nop %3\n\t" Op " %1, %2, 0 offen lds" \
               : : "{m0}"(__builtin_amdgcn_readfirstlane(address) + Offset), "v"(offset), "s"(d), "n"(First ? pause : 0) \
               : "memory")
  if constexpr (Bytes == 16) TL_MFMA_DIRECT("buffer_load_dwordx4");
  else TL_MFMA_DIRECT("buffer_load_dword");
}

template <int InFlight> TL_DEVICE void wait_vmcnt() {
  constexpr int count = InFlight < 63 ? InFlight : 63, other_counters = 0xf70;
  __builtin_amdgcn_s_waitcnt(count % 16 | count / 16 << 14 | other_counters);
  asm volatile("" : : : "memory");
}

// Makes the value an opaque VGPR, from which the compiler can compute nothing ahead of time.
TL_DEVICE int opaque_vgpr(int value) {
  asm volatile("" : "+v"(value));
  return value;
}

// Keeps the value's arithmetic out of packed instructions. LLVM cannot compile a fence of a uniform
// value, and the toolchain then asks for the slightly slower form.
#ifdef TL_MFMA_NO_FENCES
TL_DEVICE float unpacked(float value) {
  return __builtin_bit_cast(float, __builtin_annotation(__builtin_bit_cast(int, value), ""));
}
#else
__device__ float fenced(float) __asm("llvm.arithmetic.fence.f32");
TL_DEVICE float unpacked(float value) { return fenced(value); }
#endif

TL_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

// Makes a uniform value an opaque SGPR at this point. LLVM would otherwise gather scalar arithmetic
// in one place: near its use, or ahead of a comparison that two uses share, as that holds SCC.
template <class T> TL_DEVICE T opaque_sgpr(T value) {
  if constexpr (sizeof(T) == 4) {
    value = uniform(value);
    asm volatile("" : "+s"(value));
  }
  return value;
}

// Has the toolchain bound the kernel's registers for so many waves, and keeps its LDS allocated.
template <int Waves> TL_DEVICE void waves_per_simd(const void *) {}
// The same bound, but only if the kernel would exceed it, and then spills next to nothing.
template <int Waves> TL_DEVICE void prefers_waves() {}

TL_DEVICE void sched_barrier() { __builtin_amdgcn_sched_barrier(0); }
// Waits for a kernel argument. Its scalar load shares a counter with LDS reads and returns out of
// order, so one still pending at a loop would make the first wait of every iteration a wait for all.
TL_DEVICE void fetch_argument(const void *pointer) { asm volatile("" : : "s"(pointer)); }

// Replaces HIP's barrier. Only a clobber keeps a read of LDS from sinking past it, into the branch
// that uses the value. And LLVM drops the implied wait at the top of a loop if nothing is pending on
// the way in, so the wait is spelled out unless the barrier is known to follow work on LDS.
template <bool Wait> TL_DEVICE void barrier() {
  asm volatile("" : : : "memory");
  if constexpr (Wait) __builtin_amdgcn_s_waitcnt(0xc07f);
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
TL_DEVICE void __syncthreads(void) { barrier<true>(); }
TL_DEVICE void barrier_after_lds() { barrier<false>(); }

TL_DEVICE void bare_barrier() { __builtin_amdgcn_s_barrier(); }
template <int Level> TL_DEVICE void set_priority() { __builtin_amdgcn_s_setprio(Level); }

// Gives one of the two values in lanes `lane` and `lane ^ Mask`: Which = 0 and 1 give both, in any order.
template <int Mask, int Which> TL_DEVICE int word_of_pair(int own) {
#ifdef __gfx950__
  if constexpr (Mask == 32) return __builtin_amdgcn_permlane32_swap(own, own, false, false)[Which];
  if constexpr (Mask == 16) return __builtin_amdgcn_permlane16_swap(own, own, false, false)[Which];
#endif
  constexpr int dpp = Mask == 1 ? 0xb1 : Mask == 2 ? 0x4e : 0x128; // Two quad_perms, and row_ror:8.
  if constexpr (Which == 0) return own;
  else if constexpr (Mask < 16 && Mask != 4) return __builtin_amdgcn_mov_dpp(own, dpp, 0xf, 0xf, true);
  else if constexpr (Mask < 32) return __builtin_amdgcn_ds_swizzle(own, Mask << 10 | 0x1f);
  else return __builtin_amdgcn_ds_bpermute((threadIdx.x % 64 ^ Mask) * 4, own);
}

template <int Mask, int Which, class T> TL_DEVICE T of_pair(T value) {
  constexpr int words = (sizeof(T) + 3) / 4;
  int bits[words] = {};
  __builtin_memcpy(bits, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < words; ++i) bits[i] = word_of_pair<Mask, Which>(bits[i]);
  __builtin_memcpy(&value, bits, sizeof(T));
  return value;
}

// Reads the value in lane `lane ^ mask`, for any mask.
template <class T> TL_DEVICE T from_lane(T value, int mask) {
  const int lane = __builtin_amdgcn_mbcnt_hi(-1, __builtin_amdgcn_mbcnt_lo(-1, 0));
  int bits[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(bits, &value, sizeof(T));
#pragma unroll
  for (int &word : bits) word = __builtin_amdgcn_ds_bpermute((lane ^ mask) * 4, word);
  __builtin_memcpy(&value, bits, sizeof(T));
  return value;
}

}  // namespace tl_mfma
