// cumsum and cumprod of integers. They wrap around, so signs make no difference and any order gives the same bits.
#include "running_totals.cuh"
#include "words.cuh"

template <bool multiplies>
struct Wrapping {
  Word word = multiplies ? 1 : 0;

  __device__ static Wrapping of(Word x) { return {x}; }
  __device__ Word value() const { return word; }
  __device__ friend Wrapping join(Wrapping a, Wrapping b) { return {multiplies ? a.word * b.word : a.word + b.word}; }
};

#define RUNNING_TOTAL(name, Total)                                                                                  \
  KERNEL name(const void* x, void* y, Total* totals, Index width, Index rows, Index n, Index size, Index segments, \
              Index stage) {                                                                                        \
    Segment segment(rows, n, size, segments);                                                                       \
    Index row = segment.team.position * n;                                                                          \
    auto load = [&](Index i) { return load_word(x, width, row + i); };                                              \
    segment.scan(stage, totals, load, [&](Index i, Word total) { store_word(y, width, row + i, total); });          \
  }

RUNNING_TOTAL(cumsum, Wrapping<false>)
RUNNING_TOTAL(cumprod, Wrapping<true>)
