// A tensor of any floating dtype, read and written as T. Converting here spares every kernel a
// cast before and after, and a copy of itself for each mix of dtypes.
#pragma once

#include "numbers.cuh"

enum Dtype { FLOAT16 = 1, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128 };

constexpr Index NATIVE = (IS_COMPLEX ? COMPLEX64 : FLOAT32) + (sizeof(Real) == 8);

// A float that rounds to 16 bits as `value` itself would: truncated, with its last bit set if inexact.
__device__ inline float round_to_odd(float value) { return value; }
__device__ inline float round_to_odd(double value) {
  float nearest = float(value);
  if (double(nearest) == value || value != value) return nearest;
  return __uint_as_float((__float_as_uint(nearest) - (fabs(double(nearest)) > fabs(value))) | 1u);
}

__device__ inline unsigned short to_bfloat16(float value) {
  if (value != value) return 0x7fc0;
  unsigned bits = __float_as_uint(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

// A kernel parameter. An absent tensor has no data.
struct Tensor {
  void* data;
  Index dtype;  // a gradwire.v1.Dtype

  template <class U>
  __device__ U* as() const {
    return static_cast<U*>(data);
  }

  __device__ T operator[](Index i) const {
    if (dtype == NATIVE) return as<T>()[i];
    switch (dtype) {
      case FLOAT16: return Real(from_float16(as<unsigned short>()[i]));
      case BFLOAT16: return Real(__uint_as_float(unsigned(as<unsigned short>()[i]) << 16));
      case FLOAT32: return Real(as<float>()[i]);
#if IS_COMPLEX
      case COMPLEX64: return T(as<Complex<float>>()[i]);
      case COMPLEX128: return T(as<Complex<double>>()[i]);
#endif
      default: return Real(as<double>()[i]);
    }
  }

  // A complex T is only ever stored as a complex dtype, and a real T as a real one.
  __device__ void store(Index i, T value) const {
#if IS_COMPLEX
    if (dtype == COMPLEX64) as<Complex<float>>()[i] = Complex<float>(value);
    else as<Complex<double>>()[i] = Complex<double>(value);
#else
    if (dtype == FLOAT32) as<float>()[i] = float(value);
    else if (dtype == FLOAT64) as<double>()[i] = value;
    else if (dtype == FLOAT16) as<unsigned short>()[i] = to_float16(round_to_odd(value));
    else as<unsigned short>()[i] = to_bfloat16(round_to_odd(value));
#endif
  }
};
