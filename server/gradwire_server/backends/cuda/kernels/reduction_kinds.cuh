// Each reduction's gradient as functions of single elements, for the skeleton in reductions.cu:
//   peak  = pick over key(element), from no_peak(), and then settled
//   total = combine over term(element, peak), from no_total()
//   the gradient at an element = Kind(peak, total, g)(element)
#pragma once

#include "numbers.cuh"

struct LargestPeak {
  using Peak = Real;
  static constexpr bool has_peak = true;
  __device__ static Peak no_peak() { return -infinity(); }
  __device__ static Peak key(T x) { return real(x); }
  __device__ static Peak pick(Peak a, Peak b) { return max_or_nan(a, b); }
  __device__ static Peak settle(Peak peak) { return peak; }
};

// Double precision keeps counts exact and long sums clear of rounding.
struct SummedTotal {
  using Total = double;
  static constexpr bool has_total = true;
  __device__ static Total no_total() { return 0; }
  __device__ static Total combine(Total a, Total b) { return a + b; }
};

template <bool mean>
struct SkippingNan : LargestPeak, SummedTotal {
  static constexpr bool has_peak = false, has_total = mean;
  __device__ static Total term(T x, Peak) { return !is_nan(x); }

  T each;
  SkippingNan() = default;
  __device__ SkippingNan(Peak, Total count, T g) : each(mean ? T(Wide(g) / count) : g) {}
  __device__ T operator()(T x) const { return is_nan(x) ? T(0) : each; }
};

// The peak is turned into a scale that brings the elements near 1, so that their squares stay in range.
struct FrobeniusNorm : LargestPeak, SummedTotal {
  __device__ static Peak key(T x) { return size(x); }
  __device__ static Peak settle(Peak peak) {
    Real tiny = sizeof(Real) == 4 ? 0x1p-126 : 0x1p-1022;
    return peak < infinity() ? 1 / lesser(greater(peak, tiny), 1 / tiny) : not_a_number();
  }
  __device__ static Total term(T x, Peak scale) { return squared(x * scale); }

  Real scale, over_norm, g;
  FrobeniusNorm() = default;
  __device__ FrobeniusNorm(Peak scale, Total total, T g) : scale(scale), over_norm(1 / sqrt(total)), g(real(g)) {}
  __device__ T operator()(T x) const { return over_norm == infinity() ? T(0) : x * scale * over_norm * g; }
};

// A product is kept as a mantissa and a power of two, without the zeros, infinities and NaNs.
// The peak has a bit for each of those that came once, and again three bits up if it came twice.
struct Prod {
  enum { ZERO = 1, INF = 2, UNDEFINED = 4 };

  using Peak = int;
  static constexpr bool has_peak = true, has_total = true;
  __device__ static Peak no_peak() { return 0; }
  __device__ static Peak key(T x) {
    Real magnitude = size(x);
    if (magnitude < infinity()) return magnitude == 0 ? ZERO : 0;
    return !IS_COMPLEX && magnitude == infinity() ? INF : UNDEFINED;
  }
  __device__ static Peak pick(Peak a, Peak b) { return a | b | (a & b & 7) << 3; }
  __device__ static Peak settle(Peak seen) { return seen; }

  struct Total {
    Wide mantissa;
    Index power;
  };
  __device__ static Total split(Wide z, Index power = 0) {
    int own = 0;
    if (size(z) < double(infinity())) frexp(size(z), &own);
    return {scaled(z, -own), power + own};
  }
  __device__ static Total no_total() { return {1.0, 0}; }
  __device__ static Total term(T x, Peak) {
    return split(key(x) ? Wide(!IS_COMPLEX && real(x) < 0 ? -1.0 : 1.0) : Wide(conj(x)));
  }
  __device__ static Total combine(Total a, Total b) { return split(a.mantissa * b.mantissa, a.power + b.power); }

  Peak seen;
  Total all;
  Prod() = default;
  __device__ Prod(Peak seen, Total total, T g) : seen(seen), all(combine(total, split(Wide(g)))) {}
  __device__ T operator()(T x) const {
    Total own = term(x, seen);
    Wide others = all.mantissa / own.mantissa;
    int among = (seen & 7 & ~key(x)) | seen >> 3;
    if (among) return T(others * double(among == ZERO ? 0 : among == INF ? infinity() : not_a_number()));
    return T(scaled(others, int(greater(Index(-4096), lesser(all.power - own.power, Index(4096))))));
  }
};

#if !IS_COMPLEX

// The elements that tie for the extreme share g. If the slice has NaNs, they share it.
template <int sign>
struct Extreme : LargestPeak, SummedTotal {
  __device__ static Peak key(T x) { return sign * x; }
  __device__ static bool ties(T x, Peak peak) { return key(x) == peak || x != x; }
  __device__ static Total term(T x, Peak peak) { return ties(x, peak); }

  Real peak, each;
  Extreme() = default;
  __device__ Extreme(Peak peak, Total count, T g) : peak(peak), each(Real(g / count)) {}
  __device__ T operator()(T x) const { return ties(x, peak) ? each : 0; }
};

// g softmax(x). Elements at +inf share g, and elements at -inf get 0, even if all are.
struct LogSumExp : LargestPeak, SummedTotal {
  __device__ static Real weight(T x, Peak peak) { return x == peak ? Real(1) : exp(x - peak); }
  __device__ static Total term(T x, Peak peak) { return weight(x, peak); }

  Real peak, factor;
  LogSumExp() = default;
  __device__ LogSumExp(Peak peak, Total total, T g) : peak(peak), factor(Real(g / total)) {}
  __device__ T operator()(T x) const {
    bool left_out = (x == -infinity() && peak == peak) || (peak == infinity() && x != peak);
    return left_out ? 0 : weight(x, peak) * factor;
  }
};

#endif
