// The functions that CUDA's maths library lacks, or does not compute well enough. Its `pow` and `hypot` may be a few
// units off in the last place even where the result is a whole number, which a loss that compares one would notice.
#pragma once

#include "grid.cuh"

// Whether `product`, which is a·b rounded, lost nothing. It is false if any of the three is not finite.
template <class Float>
__device__ inline bool is_exact(Float a, Float b, Float product) {
  return fma(a, b, -product) == 0;
}

// Exact whenever xʸ is a float. That needs y = n/2ᵏ, so it is found from k square roots and a few products. The
// first of those that rounds shows that xʸ is no float, and leaves it to the library.
template <class Float>
__device__ inline Float power(Float x, Float y) {
  // Beyond these, even a power of two has no exact result.
  constexpr Float LARGEST_EXPONENT = 1074, LARGEST_DENOMINATOR = 1024;
  Float base = x, count = fabs(y), result = 1;
  bool exact = x != 0 && count <= LARGEST_EXPONENT && rint(y * LARGEST_DENOMINATOR) == y * LARGEST_DENOMINATOR;
  for (; exact && rint(count) != count; count *= 2) {
    Float root = sqrt(base);
    exact = is_exact(root, root, base);
    base = root;
  }
  // A power of two is inverted first, since 2¹⁰⁷⁴ overflows though 2⁻¹⁰⁷⁴ is a float.
  bool inverts_last = y < 0;
  if (exact && inverts_last && is_exact(1 / base, base, Float(1))) base = 1 / base, inverts_last = false;
  for (int bits = exact ? int(count) : 0; exact && bits; bits >>= 1) {
    if (bits & 1) exact = is_exact(result, base, result * base), result *= base;
    if (bits > 1) exact = exact && is_exact(base, base, base * base), base *= base;
  }
  // A rounding error too small for any float looks like none, so a tiny result is not trusted to be inverted.
  if (exact && inverts_last) exact = fabs(result) >= Float(sizeof(Float) == 4 ? 0x1p-100 : 0x1p-960);
  if (!exact) return pow(x, y);
  return inverts_last ? 1 / result : result;
}

// Exact whenever the sum of squares is, as for 3, 4 and 5. A power of two keeps the squares in range.
template <class Float>
__device__ inline Float hypotenuse(Float x, Float y) {
  constexpr bool IS_SINGLE = sizeof(Float) == 4;
  constexpr Float LARGE = Float(IS_SINGLE ? 0x1p48 : 0x1p400), SCALE = Float(IS_SINGLE ? 0x1p100 : 0x1p700);
  const Float infinity = __uint_as_float(0x7f800000u), size = greater(fabs(x), fabs(y));
  if (fabs(x) == infinity || fabs(y) == infinity) return infinity;  // even if the other is NaN
  Float scale = 1, unscale = 1;
  if (size > LARGE) scale = 1 / SCALE, unscale = SCALE;
  if (size < 1 / LARGE) scale = SCALE, unscale = 1 / SCALE;
  x *= scale, y *= scale;
  return sqrt(fma(x, x, y * y)) * unscale;
}

// The terms are in rising order.
template <class Float, class... Terms>
__device__ inline Float polynomial(Float x, Float first, Terms... others) {
  if constexpr (sizeof...(others) == 0) return first;
  else return fma(polynomial(x, others...), x, first);
}
