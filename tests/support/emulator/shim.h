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

template <class U>
void atomicMax(U* element, U value) { *element = *element < value ? value : *element; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

namespace maths {
#define UNARY(name)                                              \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                         \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(sin) UNARY(cos)
BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(fmod) BINARY(copysign)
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
