// Gradients that only move values. They see words of `word_bytes` bytes, whatever the dtype.
#include "grid.cuh"

struct alignas(16) Word16 {
  unsigned long long low, high;
};

// Calls body with a zero of the type that has `bytes` bytes.
template <class Body>
__device__ inline void with_word(Index bytes, Body body) {
  switch (bytes) {
    case 1: return body((unsigned char)0);
    case 2: return body((unsigned short)0);
    case 4: return body(0u);
    case 8: return body(0ull);
    default: return body(Word16{0, 0});
  }
}

// dA is dL below the diagonal, and dU on and above it.
KERNEL lu_unpack_grad(Buffer dl, Buffer du, Buffer da, Index word_bytes, Index count, Index m, Index n) {
  with_word(word_bytes, [&](auto zero) {
    using Word = decltype(zero);
    Index k = lesser(m, n);
    FOR_EACH_IN_GRID(element, count * m * n) {
      Index row = element / n, j = element % n, item = row / m, i = row % m;
      Word value = zero;
      if (i > j && dl.data) value = dl.as<Word>()[row * k + j];
      if (i <= j && du.data) value = du.as<Word>()[(item * k + i) * n + j];
      da.as<Word>()[element] = value;
    }
  });
}

// Every row of an item of shape (reduced, inner) is the item's cotangent.
KERNEL sum_grad(Buffer g, Buffer dx, Index word_bytes, Index count, Index reduced, Index inner) {
  with_word(word_bytes, [&](auto zero) {
    using Word = decltype(zero);
    FOR_EACH_IN_GRID(element, count * reduced * inner) {
      dx.as<Word>()[element] = g.as<Word>()[element / (reduced * inner) * inner + element % inner];
    }
  });
}

// The filled elements of a stack of flat items: in each period of an item, `length` elements, `step` apart.
struct Diagonal {
  Index size, first, step, length, period;

  // How many filled elements come before position `at` of an item.
  __device__ Index before(Index at) const {
    Index in_period = greater(at % period - first + step - 1, Index(0)) / step;
    return at / period * length + lesser(in_period, length);
  }
  __device__ Index before_in_stack(Index at) const { return at / size * before(size) + before(at % size); }

  __device__ Index position_in_stack(Index element) const {
    Index per_item = before(size), within = element % per_item;
    return element / per_item * size + within / length * period + first + within % length * step;
  }
};

// Each block copies one tile, 16 bytes at a time, and then zeroes the few filled elements in it.
KERNEL fill_diagonal_grad(Buffer dy, Buffer dx, Index word_bytes, Index tile_bytes, Index count, Index size,
                          Index first, Index step, Index length, Index period) {
  Index begin = blockIdx.x * tile_bytes, end = lesser(begin + tile_bytes, count * size * word_bytes);
  for (Index i = begin / 16 + threadIdx.x; i < end / 16; i += THREADS) dx.as<Word16>()[i] = dy.as<Word16>()[i];
  for (Index i = end / 16 * 16 + threadIdx.x; i < end; i += THREADS) dx.as<char>()[i] = dy.as<char>()[i];
  __syncthreads();

  Diagonal diagonal{size, first, step, length, period};
  Index first_element = diagonal.before_in_stack(begin / word_bytes);
  Index last_element = diagonal.before_in_stack(end / word_bytes);
  with_word(word_bytes, [&](auto zero) {
    for (Index element = first_element + threadIdx.x; element < last_element; element += THREADS) {
      dx.as<decltype(zero)>()[diagonal.position_in_stack(element)] = zero;
    }
  });
}
