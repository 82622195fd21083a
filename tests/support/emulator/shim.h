// What kernels/hardware.cuh and the GPU compiler provide, for a host compiler. host.cpp has the other half.
// It includes no header, since parsing one would take longer than building most kernels.
#pragma once

#define __global__
#define __device__
#define __launch_bounds__(...)
#define NOINLINE
#define memcpy __builtin_memcpy

struct Coordinates {
  unsigned x;
};
extern Coordinates threadIdx, blockIdx, gridDim;
extern void* block_memory;

void __syncthreads();
unsigned exchange_word(unsigned word, int apart);
long long address_of(const void* pointer);
void allow_any_order(const void* pointer);
float from_float16(unsigned short bits);
unsigned short to_float16(float value);

template <class U>
U* shared_memory() { return static_cast<U*>(block_memory); }

// One thread runs at a time, and sees all that the others have written.
inline void __threadfence() {}
inline unsigned atomicInc(unsigned* counter, unsigned last) {
  unsigned old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}

template <class U>
void atomicAdd(U* element, U value) {
  if (U(0.5) != 0) allow_any_order(element);
  *element += value;
}

// The hardware's flushes subnormal terms, totals and results to zero, whatever the compiler's options.
inline float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }
inline void atomicAdd(float* element, float value) {
  allow_any_order(element);
  *element = flushed(flushed(*element) + flushed(value));
}

// The kernels use it only to add floats.
inline unsigned atomicCAS(unsigned* element, unsigned expected, unsigned value) {
  allow_any_order(element);
  unsigned old = *element;
  if (old == expected) *element = value;
  return old;
}

template <class U>
void atomicMax(U* element, U value) { *element = *element < value ? value : *element; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

namespace maths {
// The host's `pow` and `hypot` are exact where the result is a float, and CUDA's need not be. So here they are one
// float too near to zero, except at the values that the C standard fixes: 0, ±1, inf and NaN.
inline bool is_fixed(double x) { return x == 0 || __builtin_fabs(x) == 1 || !__builtin_isfinite(x); }
inline float nudged(float x) { return is_fixed(x) ? x : __builtin_nextafterf(x, 0); }
inline double nudged(double x) { return is_fixed(x) ? x : __builtin_nextafter(x, 0); }

#define UNARY(name)                                              \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                         \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
#define INEXACT(name)                                                                 \
  inline float name(float x, float y) { return nudged(__builtin_##name##f(x, y)); } \
  inline double name(double x, double y) { return nudged(__builtin_##name(x, y)); }
UNARY(fabs) UNARY(rint) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(sin) UNARY(cos)
BINARY(atan2) BINARY(fmod) BINARY(copysign) INEXACT(pow) INEXACT(hypot)
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline double ldexp(double x, int power) { return __builtin_ldexp(x, power); }
inline double frexp(double x, int* power) { return __builtin_frexp(x, power); }
}  // namespace maths

// A launch's arguments, as the words that a GPU would get. Each kernel's entry checks them against its parameters.
enum class Kind : long long { INTEGER, POINTER, TENSOR };
struct Argument {
  Kind kind;
  long long words[2];
};
extern Argument* arguments;
void expect_arguments(const Kind* kinds, int count);

template <class Parameter>
constexpr Kind kind_of = sizeof(Parameter) == 16 ? Kind::TENSOR : Kind::INTEGER;
template <class U>
constexpr Kind kind_of<U*> = Kind::POINTER;

template <int... at>
struct Positions {};
template <int count, int... at>
struct Counting : Counting<count - 1, count - 1, at...> {};
template <int... at>
struct Counting<0, at...> : Positions<at...> {};

template <class... Parameters, int... at>
__attribute__((no_sanitize("address", "undefined"))) void call_with(void (*kernel)(Parameters...), Positions<at...>) {
  static_assert(((sizeof(Parameters) == 8 || sizeof(Parameters) == 16) && ...), "the device passes words");
  static constexpr Kind kinds[] = {kind_of<Parameters>...};
  expect_arguments(kinds, sizeof...(Parameters));
  kernel(*reinterpret_cast<Parameters*>(arguments[at].words)...);
}

template <class... Parameters>
void call(void (*kernel)(Parameters...)) { call_with(kernel, Counting<sizeof...(Parameters)>()); }
