// The one skeleton of the reduction kernels, over items of shape (reduced, inner).
//
// A team of threads takes each slice: it finds the peak, then the total, then writes the gradient,
// the later sweeps mostly from cache. A block is (items, team, width) threads, with `width` running
// along the inner axis, so neighbouring threads read neighbouring cells whichever axis is reduced.
#include "reduction_kinds.cuh"
#include "tensor.cuh"

// Slices too few to fill the GPU are cut into segments, each with its own block. Then every stage
// is a launch of its own, and leaves one partial value for each slice and segment.
enum Stage { ALL, PEAK, TOTAL, WRITE };

// Merges the values of a team, whose members are `width` threads apart. Every thread must call it.
template <class Value, class Merge>
__device__ inline Value across_team(Value value, int member, int team, int width, Merge merge) {
  if (team == 1) return value;
  Value* mine = shared_memory<Value>() + threadIdx.x;
  *mine = value;
  __syncthreads();
  for (int half = team / 2; half > 0; half /= 2) {
    if (member < half) *mine = merge(*mine, mine[half * width]);
    __syncthreads();
  }
  value = mine[-member * width];
  __syncthreads();  // the next merge reuses the memory
  return value;
}

template <class Kind>
__device__ inline void sweep(Tensor x, Tensor g, Tensor dx, Buffer peaks, Buffer totals, Index count,
                             Index reduced, Index inner, int width, int team, Index segments, Index stage) {
  using Peak = typename Kind::Peak;
  using Total = typename Kind::Total;
  static_assert(sizeof(Peak) <= PARTIAL_BYTES && sizeof(Total) <= PARTIAL_BYTES, "the host allots no more");

  Index tiles_across = (inner + width - 1) / width, tile = blockIdx.x / segments, segment = blockIdx.x % segments;
  Index item = tile / tiles_across * (THREADS / (width * team)) + threadIdx.x / (width * team);
  Index column = tile % tiles_across * width + threadIdx.x % width;
  int member = threadIdx.x / width % team;
  // A thread past the edge has no cells, but stays for the barriers.
  bool active = item < count && column < inner;
  Index slice = item * inner + column, partial = slice * segments, partials = active ? segments : 0;

  Index length = (reduced + segments - 1) / segments, origin = item * reduced * inner + column;
  Index begin = origin + (segment * length + member) * inner, step = team * inner;
  Index end = active ? origin + lesser(reduced, (segment + 1) * length) * inner : 0;

  Peak peak = Kind::no_peak();
  if (Kind::has_peak) {
    if (stage <= PEAK) {
#pragma unroll 4
      for (Index at = begin; at < end; at += step) peak = Kind::pick(peak, Kind::key(x[at]));
    } else {
      for (Index at = member; at < partials; at += team) peak = Kind::pick(peak, peaks.as<Peak>()[partial + at]);
    }
    peak = across_team(peak, member, team, width, [](Peak a, Peak b) { return Kind::pick(a, b); });
  }
  if (stage == PEAK) {
    if (active && member == 0) peaks.as<Peak>()[partial + segment] = peak;
    return;
  }
  peak = Kind::settle(peak);

  Total total = Kind::no_total();
  if (Kind::has_total) {
    if (stage <= TOTAL) {
#pragma unroll 4
      for (Index at = begin; at < end; at += step) total = Kind::combine(total, Kind::term(x[at], peak));
    } else {
      for (Index at = member; at < partials; at += team) {
        total = Kind::combine(total, totals.as<Total>()[partial + at]);
      }
    }
    total = across_team(total, member, team, width, [](Total a, Total b) { return Kind::combine(a, b); });
  }
  if (stage == TOTAL) {
    if (active && member == 0) totals.as<Total>()[partial + segment] = total;
    return;
  }

  if (!active) return;
  Kind gradient(peak, total, g[slice]);
#pragma unroll 4
  for (Index at = begin; at < end; at += step) dx.store(at, gradient(x[at]));
}

#define REDUCTION(name, Kind)                                                                              \
  KERNEL name(Tensor x, Tensor g, Tensor dx, Buffer peaks, Buffer totals, Index count, Index reduced,      \
              Index inner, Index width, Index team, Index segments, Index stage) {                         \
    sweep<Kind>(x, g, dx, peaks, totals, count, reduced, inner, int(width), int(team), segments, stage);   \
  }

REDUCTION(nansum_grad, SkippingNan<false>)
REDUCTION(nanmean_grad, SkippingNan<true>)
REDUCTION(prod_grad, Prod)
REDUCTION(frobenius_norm_grad, FrobeniusNorm)
#if !IS_COMPLEX
REDUCTION(amax_grad, Extreme<1>)
REDUCTION(amin_grad, Extreme<-1>)
REDUCTION(logsumexp_grad, LogSumExp)
#endif

// A mean reads no x, so it has nothing to sweep.
KERNEL mean_grad(Tensor g, Tensor dx, Index count, Index reduced, Index inner) {
  FOR_EACH_IN_GRID(cell, count * reduced * inner) {
    dx.store(cell, g[cell / (reduced * inner) * inner + cell % inner] / Real(reduced));
  }
}
