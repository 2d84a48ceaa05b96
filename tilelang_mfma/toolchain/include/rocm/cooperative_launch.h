// `kernel<<<grid, block, lds, stream>>>(arguments...)`, for a kernel that synchronises its grid.
#pragma once

#include <hip/hip_runtime.h>

namespace tl_mfma {

template <class... Parameters, class... Arguments>
hipError_t launch_cooperatively(void (*kernel)(Parameters...), dim3 grid, dim3 block, unsigned lds,
                                hipStream_t stream, Arguments... arguments) {
  // HIP reads each value with its parameter's type, so the arguments are converted first.
  return [&](Parameters... values) {
    void *addresses[] = {&values..., nullptr};
    return hipLaunchCooperativeKernel((const void *)kernel, grid, block, addresses, lds, stream);
  }(arguments...);
}

} // namespace tl_mfma
