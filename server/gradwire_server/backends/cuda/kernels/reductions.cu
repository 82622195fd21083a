// The one skeleton of the reduction kernels, over items of shape (reduced, inner).
//
// A team of threads (teams.cuh) finds a slice's peak, then its total, and then writes the gradient, the later sweeps
// mostly from cache. Each step moves one pack. Along rows, where inner is 1, that is a piece of one slice. Down
// columns it is one element of each of several slices, which the team takes together.
#include "reduction_kinds.cuh"
#include "teams.cuh"
#include "tensor.cuh"

// With several segments, every stage is a launch of its own, and leaves a partial value for each slice and segment.
enum Stage { ALL, PEAK, TOTAL, WRITE };

// The elements that a team takes.
template <bool along_rows>
struct Slices {
  static constexpr int MOST = along_rows ? 1 : PACK;

  Index reduced, inner;
  Team team;
  Index first, origin;  // the number of the first slice, and where it starts
  int count;

  __device__ Slices(Index items, Index reduced, Index inner, Index team_size, Index segments)
      : reduced(reduced), inner(inner), team(along_rows, items * across(inner), team_size, segments) {
    Index item = team.position / across(inner), column = team.position % across(inner) * PACK;
    first = item * inner + column;
    origin = item * reduced * inner + column;
    count = int(lesser(Index(MOST), inner - column));
  }

  __device__ static Index across(Index inner) { return along_rows ? 1 : (inner + PACK - 1) / PACK; }

  // Calls body(at, lanes) for each of this thread's packs. A lane belongs to the slice lane % MOST.
  template <class Body>
  __device__ void for_each_pack(Body body) const {
    Index steps = !team.active ? 0 : along_rows ? (reduced + PACK - 1) / PACK : reduced;
#pragma unroll 1
    for (Index step = team.first_step(); step < steps; step += team.stride()) {
      if (along_rows) body(origin + step * PACK, int(lesser(Index(PACK), reduced - step * PACK)));
      else body(origin + step * inner, count);
    }
  }

  // Merges term(element, slice) over each slice, into `values`, which hold the identity. If an earlier launch did
  // that for each segment, this merges what it left.
  template <class Value, class Term, class Merge>
  __device__ void fold(Value (&values)[MOST], Tensor x, Buffer partials, bool begun, Term term, Merge merge) const {
    static_assert(sizeof(Value) <= PARTIAL_BYTES, "the host allots no more");
    if (!begun) {
      for_each_pack([&](Index at, int lanes) {
        Pack<T, PACK> pack = x.pack_at(at, lanes);
        FOR_EACH_LANE(lane, PACK, lanes) {
          values[lane % MOST] = merge(values[lane % MOST], term(pack.lanes[lane], lane % MOST));
        }
      });
    } else if (team.active) {
      for (unsigned segment = team.member; segment < team.segments; segment += team.size) {
        FOR_EACH_LANE(slice, MOST, count) values[slice] = merge(values[slice], partial<Value>(partials, slice, segment));
      }
    }
    FOR_EACH_LANE(slice, MOST, MOST) values[slice] = team.merged(values[slice], merge);
  }

  template <class Value>
  __device__ void leave(const Value (&values)[MOST], Buffer partials) const {
    if (!team.leads()) return;
    FOR_EACH_LANE(slice, MOST, count) partial<Value>(partials, slice, team.segment) = values[slice];
  }

  template <class Value>
  __device__ Value& partial(Buffer partials, int slice, unsigned segment) const {
    return partials.as<Value>()[(first + slice) * team.segments + segment];
  }
};

template <class Kind, bool along_rows>
__device__ inline void sweep(Tensor x, Tensor g, Tensor dx, Buffer partial_peaks, Buffer partial_totals,
                             Slices<along_rows> slices, Index stage) {
  using Peak = typename Kind::Peak;
  using Total = typename Kind::Total;
  constexpr int MOST = Slices<along_rows>::MOST;

  Peak peaks[MOST];
  FOR_EACH_LANE(slice, MOST, MOST) peaks[slice] = Kind::no_peak();
  if constexpr (Kind::has_peak) {
    auto key = [](T value, int) { return Kind::key(value); };
    slices.fold(peaks, x, partial_peaks, stage > PEAK, key, [](Peak a, Peak b) { return Kind::pick(a, b); });
  }
  if (stage == PEAK) return slices.leave(peaks, partial_peaks);
  FOR_EACH_LANE(slice, MOST, MOST) peaks[slice] = Kind::settle(peaks[slice]);

  Total totals[MOST];
  FOR_EACH_LANE(slice, MOST, MOST) totals[slice] = Kind::no_total();
  if constexpr (Kind::has_total) {
    auto term = [&](T value, int slice) { return Kind::term(value, peaks[slice]); };
    slices.fold(totals, x, partial_totals, stage > TOTAL, term, [](Total a, Total b) { return Kind::combine(a, b); });
  }
  if (stage == TOTAL) return slices.leave(totals, partial_totals);

  if (!slices.team.active) return;
  Pack<T, PACK> cotangents = g.pack_at(slices.first, slices.count);
  Kind gradients[MOST];
  FOR_EACH_LANE(slice, MOST, MOST) gradients[slice] = Kind(peaks[slice], totals[slice], cotangents.lanes[slice]);
  slices.for_each_pack([&](Index at, int lanes) {
    Pack<T, PACK> pack = x.pack_at(at, lanes);
    FOR_EACH_LANE(lane, PACK, lanes) pack.lanes[lane] = gradients[lane % MOST](pack.lanes[lane]);
    dx.store_pack_at(at, lanes, pack);
  });
}

#define SWEEP(name, Kind, along_rows)                                                                          \
  KERNEL name(Tensor x, Tensor g, Tensor dx, Buffer peaks, Buffer totals, Index count, Index reduced,          \
              Index inner, Index team, Index segments, Index stage) {                                          \
    sweep<Kind>(x, g, dx, peaks, totals, Slices<along_rows>(count, reduced, inner, team, segments), stage);    \
  }
#define REDUCTION(kind, Kind) SWEEP(kind##_rows_grad, Kind, true) SWEEP(kind##_columns_grad, Kind, false)

REDUCTION(nansum, SkippingNan<false>)
REDUCTION(nanmean, SkippingNan<true>)
REDUCTION(prod, Prod)
REDUCTION(frobenius_norm, FrobeniusNorm)
#if !IS_COMPLEX
REDUCTION(amax, Extreme<1>)
REDUCTION(amin, Extreme<-1>)
REDUCTION(logsumexp, LogSumExp)
#endif

// A mean reads no x, so it has nothing to sweep.
KERNEL mean_grad(Tensor g, Tensor dx, Index count, Index reduced, Index inner) {
  FOR_EACH_IN_GRID(element, count * reduced * inner) {
    dx.store(element, g[element / (reduced * inner) * inner + element % inner] / Real(reduced));
  }
}
