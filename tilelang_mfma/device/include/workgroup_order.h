// Chooses the tile that a workgroup computes. Everything here is the same in all lanes of a wave.
namespace tl_mfma::order {

struct Division {
  unsigned quotient, remainder;
};

// Divides bit by bit on the scalar unit. The compiler would borrow the vector unit's reciprocal.
TL_DEVICE Division divide(unsigned a, unsigned b) {
  if (__builtin_constant_p(b)) return {a / b, a % b};
  unsigned quotient = 0;
#pragma nounroll
  for (int bit = __builtin_clz(b) - __builtin_clz(a | b); bit >= 0; --bit) {
    unsigned fits = a >= b << bit ? 1u << bit : 0;
    a -= fits * b, quotient |= fits;
  }
  return {quotient, a};
}

struct Span {
  unsigned start, size;

  // Keeps the half that holds tile `index`, of a rectangle whose other side is `across`.
  TL_DEVICE void halve(unsigned &index, unsigned across) {
    unsigned first = (size + 1) / 2;
    bool second = index >= first * across;
    index -= second ? first * across : 0;
    start += second ? first : 0;
    size = second ? size - first : first;
  }
};

// Gives each XCD a compact patch of tiles. A grid size of 0 is one that is known only at run time.
template <unsigned xcds, unsigned panel, bool by_rows, unsigned gx, unsigned gy, unsigned gz>
TL_DEVICE dim3 tile() {
  unsigned nx = gx ? gx : gridDim.x, ny = gy ? gy : gridDim.y, nz = gz ? gz : gridDim.z;
  unsigned launched = blockIdx.x + nx * (blockIdx.y + (gz == 1 ? 0 : ny * blockIdx.z));

  // The chip deals workgroups to its XCDs in turn. Give each XCD one run of the sequence instead.
  unsigned total = nx * ny * nz, xcd = launched % xcds, longer = total % xcds;
  unsigned place = xcd * (total / xcds) + (xcd < longer ? xcd : longer) + launched / xcds;
  auto [z, index] = gz == 1 ? Division{0, place} : divide(place, nx * ny);

  // The sequence visits a plane patch by patch: halve the longer side until each XCD has a patch.
  Span along{0, by_rows ? nx : ny}, across{0, by_rows ? ny : nx};
#pragma unroll
  for (unsigned patches = 1; patches < xcds; patches *= 2) {
    if (patches * nz % xcds == 0) break;
    if (across.size >= along.size) across.halve(index, along.size);
    else along.halve(index, across.size);
  }

  // It visits a patch panel by panel, back and forth.
  unsigned width = panel < across.size ? panel : across.size;
  auto [number, inside] = divide(index, width * along.size);
  unsigned left = across.size - number * width;
  auto [step, offset] = divide(inside, left < width ? left : width);
  unsigned a = along.start + (number % 2 ? along.size - 1 - step : step);
  unsigned b = across.start + number * width + offset;
  return by_rows ? dim3(a, b, z) : dim3(b, a, z);
}

// Starts the longest workgroups first: `axis` becomes the slowest, and runs from its heavy end.
template <int axis, bool rises, unsigned gx, unsigned gy, unsigned gz> TL_DEVICE dim3 longest_first() {
  unsigned size[] = {gx ? gx : gridDim.x, gy ? gy : gridDim.y, gz ? gz : gridDim.z}, at[3];
  unsigned launched = blockIdx.x + size[0] * (blockIdx.y + size[1] * blockIdx.z);
  constexpr int fast = axis == 0, slow = axis == 2 ? 1 : 2;
  auto [rank, rest] = divide(launched, size[fast] * size[slow]);
  auto [row, column] = divide(rest, size[fast]);
  at[axis] = rises ? size[axis] - 1 - rank : rank, at[slow] = row, at[fast] = column;
  return dim3(at[0], at[1], at[2]);
}

} // namespace tl_mfma::order
