// Running totals along rows, in parallel.
//
// A team (see teams.cuh) takes a row in rounds. In each, a member totals a chunk of neighbouring elements, learns the
// total of all before its chunk, and goes through the chunk again. Where rows are too few to fill the GPU, each is cut
// into consecutive segments, whose totals a first launch finds.
//
// A type Total starts empty, and has `of(element)`, `value()` and a commutative `join`.
#pragma once

#include "teams.cuh"

// With one segment a launch does ALL. Otherwise there is a launch for each of the next three.
enum Stage { ALL, TOTAL, SCAN, SETTLE, IN_ORDER };

// The part of a row that a team takes.
struct Segment {
  Team team;
  Index begin, span, end;

  __device__ Segment(Index rows, Index n, Index size, Index segments) : team(true, rows, size, segments) {
    Index rounds = (n - 1) / (size * CHUNK * segments) + 1;
    span = rounds * size * CHUNK;
    begin = team.segment * span;
    end = team.active ? lesser(begin + span, n) : 0;
  }

  // Calls body(first, stop) in each round, for this thread's chunk, which may be empty.
  template <class Body>
  __device__ void for_each_chunk(Body body) const {
    for (Index first = begin + team.member * CHUNK; first < begin + span; first += team.size * CHUNK) {
      body(first, lesser(first + CHUNK, end));
    }
  }

  // Leaves the team's value for a later launch.
  template <class Value>
  __device__ void leave(Value* left, Value value) const {
    if (team.leads()) left[team.position * team.segments + team.segment] = value;
  }

  // Joins what the first `count` segments of this row have left. The whole block must call it.
  template <class Value>
  __device__ Value collected(const Value* left, unsigned count) const {
    Value value;
    for (unsigned at = team.member; team.active && at < count; at += team.size) {
      value = join(value, left[team.position * team.segments + at]);
    }
    return joined(value);
  }

  template <class Value>
  __device__ Value joined(Value value) const {
    return team.merged(value, [](Value a, Value b) { return join(a, b); });
  }

  // Gives the total of the members before this one, and turns `total` into the team's. The whole block must call it.
  template <class Total>
  __device__ Total before(Total& total) const {
    Total earlier;
    for (int apart = 1; apart < lesser(team.size, WARP); apart *= 2) {
      Total other = exchange(total, apart);
      if (team.member & apart) earlier = join(other, earlier);
      total = join(total, other);
    }
    if (team.size <= WARP) return earlier;

    Total* mine = shared_memory<Total>() + threadIdx.x;
    *mine = total;
    __syncthreads();
    total = Total();
    for (int member = 0; member < team.size; member += WARP) {
      if (member == team.member / WARP * WARP) earlier = join(total, earlier);
      total = join(total, mine[member - team.member]);
    }
    __syncthreads();  // the next round reuses the memory
    return earlier;
  }

  // Does the stages TOTAL and SCAN. It calls load(i), and store(i, the total up to i).
  template <class Total, class Load, class Store>
  __device__ void scan(Index stage, Total* totals, Load load, Store store) const {
    auto total_of = [&](Index first, Index stop) {
      Total total;
      for (Index i = first; i < stop; ++i) total = join(total, Total::of(load(i)));
      return total;
    };
    Total carried;
    if (stage == TOTAL) {
      for_each_chunk([&](Index first, Index stop) { carried = join(carried, total_of(first, stop)); });
      return leave(totals, joined(carried));
    }
    if (stage == SCAN) carried = collected(totals, team.segment);
    for_each_chunk([&](Index first, Index stop) {
      Total round = total_of(first, stop);
      Total total = join(carried, before(round));
      carried = join(carried, round);
      for (Index i = first; i < stop; ++i) {
        total = join(total, Total::of(load(i)));
        store(i, total.value());
      }
    });
  }
};
