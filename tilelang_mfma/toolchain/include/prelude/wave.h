// Exchanges between the lanes of a wave, and votes across a workgroup.
#pragma once

PRELUDE_FN unsigned __lane_id() {
  unsigned low = __builtin_amdgcn_mbcnt_lo(-1, 0);
  return warpSize == 32 ? low : __builtin_amdgcn_mbcnt_hi(-1, low);
}

namespace prelude {

// Another lane's value, fetched a dword at a time.
template <class T> PRELUDE_FN T from_lane(T value, int lane) {
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  for (int &word : words)
    word = __builtin_amdgcn_ds_bpermute(lane << 2, word);
  __builtin_memcpy(&value, words, sizeof(T));
  return value;
}

} // namespace prelude

// `width` cuts the wave into groups. A lane whose source lies outside its group keeps its value.
template <class T> PRELUDE_FN T __shfl(T value, int lane, int width = warpSize) {
  return prelude::from_lane(value, (int(__lane_id()) & -width) + (lane & (width - 1)));
}
template <class T> PRELUDE_FN T __shfl_up(T value, unsigned delta, int width = warpSize) {
  int self = __lane_id(), source = self - delta;
  return prelude::from_lane(value, source >= (self & -width) ? source : self);
}
template <class T> PRELUDE_FN T __shfl_down(T value, unsigned delta, int width = warpSize) {
  int self = __lane_id(), source = self + delta;
  return prelude::from_lane(value, int((self & (width - 1)) + delta) < width ? source : self);
}
template <class T> PRELUDE_FN T __shfl_xor(T value, int mask, int width = warpSize) {
  int self = __lane_id(), source = self ^ mask;
  return prelude::from_lane(value, source < ((self + width) & -width) ? source : self);
}

PRELUDE_FN unsigned long long __ballot(int vote) { return __builtin_amdgcn_ballot_w64(vote); }
PRELUDE_FN unsigned long long __activemask() { return __ballot(1); }
PRELUDE_FN int __any(int vote) { return __ballot(vote) != 0; }
PRELUDE_FN int __all(int vote) { return __ballot(!vote) == 0; }

// These take the whole wave, whatever the mask.
#define PRELUDE_SYNC_FORM(name)                                                                    \
  template <class... A> PRELUDE_FN auto name##_sync(unsigned long long, A... arguments) {          \
    return name(arguments...);                                                                     \
  }
PRELUDE_SYNC_FORM(__shfl) PRELUDE_SYNC_FORM(__shfl_up) PRELUDE_SYNC_FORM(__shfl_down)
PRELUDE_SYNC_FORM(__shfl_xor) PRELUDE_SYNC_FORM(__ballot) PRELUDE_SYNC_FORM(__any)
PRELUDE_SYNC_FORM(__all)
#undef PRELUDE_SYNC_FORM

PRELUDE_FN void __syncwarp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

PRELUDE_FN int __syncthreads_count(int vote) {
  __shared__ int counts[1024 / warpSize];
  unsigned thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  int count = __popcll(__ballot(vote)), total = 0;
  if (thread % warpSize == 0)
    counts[thread / warpSize] = count;
  __syncthreads();
  for (unsigned wave = 0; wave * warpSize < blockDim.x * blockDim.y * blockDim.z; ++wave)
    total += counts[wave];
  __syncthreads();
  return total;
}
PRELUDE_FN int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
PRELUDE_FN int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
