// HIP's keywords, the launch geometry, barriers and fences.
#pragma once

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __HIP_PLATFORM_AMD__ 1

#define PRELUDE_BOUNDS(threads, waves, ...)                                                        \
  __attribute__((amdgpu_flat_work_group_size(1, threads), amdgpu_waves_per_eu(waves)))
#define __launch_bounds__(...) PRELUDE_BOUNDS(__VA_ARGS__, 0, )

#define PRELUDE_FN __device__ __forceinline__

struct dim3 {
  uint32_t x, y, z;
  constexpr dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
};

namespace prelude {

// The hidden kernel arguments begin with the number of workgroups along x, y and z.
PRELUDE_FN uint32_t workgroups(int axis) {
  using Counts = const uint32_t __attribute__((address_space(4))) *;
  return ((Counts)__builtin_amdgcn_implicitarg_ptr())[axis];
}

} // namespace prelude

#define PRELUDE_AXIS(axis, value)                                                                  \
  static PRELUDE_FN uint32_t get_##axis() { return value; }                                        \
  __declspec(property(get = get_##axis)) uint32_t axis;
#define PRELUDE_GEOMETRY(name, X, Y, Z)                                                            \
  struct name##_t {                                                                                \
    PRELUDE_AXIS(x, X) PRELUDE_AXIS(y, Y) PRELUDE_AXIS(z, Z)                                       \
    PRELUDE_FN operator dim3() const { return {get_x(), get_y(), get_z()}; }                       \
  };                                                                                               \
  extern const __device__ __attribute__((weak)) name##_t name;
#define PRELUDE_BUILTIN_GEOMETRY(name, builtin)                                                    \
  PRELUDE_GEOMETRY(name, builtin##_x(), builtin##_y(), builtin##_z())
PRELUDE_BUILTIN_GEOMETRY(threadIdx, __builtin_amdgcn_workitem_id)
PRELUDE_BUILTIN_GEOMETRY(blockIdx, __builtin_amdgcn_workgroup_id)
PRELUDE_BUILTIN_GEOMETRY(blockDim, __builtin_amdgcn_workgroup_size)
PRELUDE_GEOMETRY(gridDim, prelude::workgroups(0), prelude::workgroups(1), prelude::workgroups(2))
#undef PRELUDE_BUILTIN_GEOMETRY
#undef PRELUDE_GEOMETRY
#undef PRELUDE_AXIS

#ifdef __GFX9__
inline constexpr int warpSize = 64;
#else
inline constexpr int warpSize = 32;
#endif

PRELUDE_FN void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
PRELUDE_FN void __threadfence_block() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup"); }
PRELUDE_FN void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
PRELUDE_FN void __threadfence_system() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }

template <class T> PRELUDE_FN T __ldg(const T *address) { return *address; }
PRELUDE_FN void *memcpy(void *to, const void *from, size_t n) {
  return __builtin_memcpy(to, from, n);
}
PRELUDE_FN void *memset(void *to, int byte, size_t n) { return __builtin_memset(to, byte, n); }
PRELUDE_FN void abort() { __builtin_trap(); }
