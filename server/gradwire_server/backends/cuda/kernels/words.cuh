// Elements of 1, 2, 4 or 8 bytes, as unsigned words, for kernels that serve every dtype from one build.
#pragma once

#include "grid.cuh"

using Word = unsigned long long;

__device__ inline Word load_word(const void* array, Index width, Index at) {
  if (width == 8) return static_cast<const Word*>(array)[at];
  if (width == 4) return static_cast<const unsigned*>(array)[at];
  if (width == 2) return static_cast<const unsigned short*>(array)[at];
  return static_cast<const unsigned char*>(array)[at];
}

// Keeps the low bytes.
__device__ inline void store_word(void* array, Index width, Index at, Word word) {
  if (width == 8) static_cast<Word*>(array)[at] = word;
  else if (width == 4) static_cast<unsigned*>(array)[at] = unsigned(word);
  else if (width == 2) static_cast<unsigned short*>(array)[at] = static_cast<unsigned short>(word);
  else static_cast<unsigned char*>(array)[at] = static_cast<unsigned char>(word);
}
