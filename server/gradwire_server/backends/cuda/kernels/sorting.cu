// A stable argsort of rows, with NaN last and −0 equal to 0.
//
// Each element becomes an entry: an unsigned key in the same order, and its index, which breaks ties. Runs of entries
// are sorted in shared memory, and then merged in pairs, with one launch for each doubling of their length.
#include "words.cuh"

struct alignas(16) Entry {
  Word key;
  Index index;

  __device__ bool operator<(Entry other) const { return key < other.key || (key == other.key && index < other.index); }
};

constexpr Word SIGN = Word(1) << 63, LAST = ~Word(0);

// `bits` and `infinity` are shifted to the top of their words. An integer has no infinity.
__device__ inline Word key_of(Word bits, bool is_signed, Word infinity) {
  if (!infinity) return is_signed ? bits ^ SIGN : bits;
  Word magnitude = bits & ~SIGN;
  return magnitude > infinity ? LAST : bits & SIGN ? SIGN - magnitude : SIGN + magnitude;
}

// The last launch writes only the indices.
__device__ inline void store(Entry* entries, Index* indices, Index at, Entry entry) {
  if (indices) indices[at] = entry.index;
  else entries[at] = entry;
}

// Cuts each row into runs of 2^run_bits, and sorts them by a bitonic network. A block takes TILE_ELEMENTS places, which
// are several runs if the rows are short. Places beyond a row's end hold entries that sort last.
KERNEL sort_runs(const void* x, Entry* entries, Index* indices, Index width, Index is_signed, Index infinity,
                 Index rows, Index n, Index run_bits) {
  Entry* tile = shared_memory<Entry>();
  int length = 1 << run_bits;
  Index runs_per_row = ((n - 1) >> run_bits) + 1;
  Index first_row = blockIdx.x / unsigned(runs_per_row) * Index(TILE_ELEMENTS >> run_bits);
  Index first_index = Index(blockIdx.x % unsigned(runs_per_row)) << run_bits;
  auto for_each_place = [&](auto body) {
    for (int place = threadIdx.x; place < TILE_ELEMENTS; place += THREADS) {
      Index row = first_row + (place >> run_bits), index = first_index + (place & (length - 1));
      body(place, index, row < rows && index < n ? row * n + index : -1);
    }
  };

  for_each_place([&](int place, Index index, Index at) {
    tile[place] = {at < 0 ? LAST : key_of(load_word(x, width, at) << (64 - 8 * width), is_signed, infinity), index};
  });
  for (int merged = 2; merged <= length; merged *= 2) {
    for (int apart = merged / 2; apart; apart /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < TILE_ELEMENTS / 2; pair += THREADS) {
        // The first step of a merge pairs its two halves from the outside in, so that every step sorts upwards.
        int low = 2 * pair - (pair & (apart - 1)), high = 2 * apart == merged ? low ^ (merged - 1) : low + apart;
        Entry a = tile[low], b = tile[high];
        if (b < a) tile[low] = b, tile[high] = a;
      }
    }
  }
  __syncthreads();
  for_each_place([&](int place, Index, Index at) {
    if (at >= 0) store(entries, indices, at, tile[place]);
  });
}

// Merges neighbouring runs of a length that is a power of two. A thread makes CHUNK entries of the result, and first
// finds by bisection how many of those before them come from each run.
KERNEL merge_runs(const Entry* runs, Entry* entries, Index* indices, Index rows, Index n, Index length) {
  Index chunks_per_row = (n - 1) / CHUNK + 1;
  FOR_EACH_IN_GRID(chunk, rows * chunks_per_row) {
    Index row = chunk / chunks_per_row, first = (chunk - row * chunks_per_row) * CHUNK;
    Index start = first & -(2 * length), middle = lesser(start + length, n), end = lesser(middle + length, n);
    const Entry* from = runs + row * n;

    // If the left run goes on from `left`, the right goes on from `both - left`.
    Index both = first + middle, left = greater(start, both - end), most = lesser(first, middle);
    while (left < most) {
      Index guess = (left + most) / 2;
      if (from[guess] < from[both - guess - 1]) left = guess + 1;
      else most = guess;
    }
    for (Index right = both - left, at = first; at < lesser(first + CHUNK, end); ++at) {
      bool takes_left = right == end || (left < middle && from[left] < from[right]);
      store(entries, indices, row * n + at, from[takes_left ? left++ : right++]);
    }
  }
}
