// A table of 64 entries is one register, with an entry in each lane. All lanes must be active.
namespace tl_mfma {

template <class T> TL_DEVICE T table_entry(T table, int number) {
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &table, sizeof(T));
#pragma unroll
  for (int &word : words) word = __builtin_amdgcn_readlane(word, number & 63);
  __builtin_memcpy(&table, words, sizeof(T));
  return table;
}

TL_DEVICE int count_lanes(bool chosen) { return __builtin_popcountll(__builtin_amdgcn_ballot_w64(chosen)); }

// Makes a table of the chosen lanes' numbers, in order. The others' numbers follow.
TL_DEVICE int list_lanes(bool chosen, int lane) {
  const unsigned long long mask = __builtin_amdgcn_ballot_w64(chosen);
  const int before = __builtin_amdgcn_mbcnt_hi(mask >> 32, __builtin_amdgcn_mbcnt_lo(mask, 0));
  return __builtin_amdgcn_ds_permute(4 * (chosen ? before : __builtin_popcountll(mask) + lane - before), lane);
}

}  // namespace tl_mfma
