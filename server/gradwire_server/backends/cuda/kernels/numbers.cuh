// The compute type T, chosen by the macros REAL and IS_COMPLEX, and arithmetic that reads the same
// for real and complex numbers.
#pragma once

#include "grid.cuh"

template <class R>
struct alignas(2 * sizeof(R)) Complex {
  R re, im;

  Complex() = default;
  __device__ Complex(R re, R im = 0) : re(re), im(im) {}
  template <class S>
  __device__ explicit Complex(Complex<S> z) : re(R(z.re)), im(R(z.im)) {}

  __device__ friend Complex operator-(Complex a) { return {-a.re, -a.im}; }
  __device__ friend Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  __device__ friend Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
  __device__ friend Complex operator*(Complex a, R b) { return {a.re * b, a.im * b}; }
  __device__ friend Complex operator/(Complex a, R b) { return {a.re / b, a.im / b}; }
  __device__ friend Complex operator*(Complex a, Complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
  __device__ friend Complex operator/(Complex a, Complex b) {
    // Dividing b by its larger part first keeps |b|^2 in range.
    R size = greater(fabs(b.re), fabs(b.im));
    b = b / size;
    return a * (Complex(b.re, -b.im) / (b.re * b.re + b.im * b.im)) / size;
  }
  __device__ void operator+=(Complex b) { *this = *this + b; }
  __device__ void operator-=(Complex b) { *this = *this - b; }
};

using Real = REAL;
#if IS_COMPLEX
using T = Complex<Real>;
using Wide = Complex<double>;
#else
using T = Real;
using Wide = double;
#endif

template <class R> __device__ inline R real(R x) { return x; }
template <class R> __device__ inline R imag(R) { return 0; }
template <class R> __device__ inline R conj(R x) { return x; }
template <class R> __device__ inline R without_real(R) { return 0; }
template <class R> __device__ inline R real(Complex<R> z) { return z.re; }
template <class R> __device__ inline R imag(Complex<R> z) { return z.im; }
template <class R> __device__ inline Complex<R> conj(Complex<R> z) { return {z.re, -z.im}; }
template <class R> __device__ inline Complex<R> without_real(Complex<R> z) { return {0, z.im}; }

// z times 2 to the given power.
__device__ inline double scaled(double x, int power) { return ldexp(x, power); }
__device__ inline Complex<double> scaled(Complex<double> z, int power) {
  return {ldexp(z.re, power), ldexp(z.im, power)};
}

template <class R>
__device__ inline R max_or_nan(R a, R b) {
  return b > a || b != b ? b : a;
}

// The larger of the parts' magnitudes: within a factor of 2 of |z|, and never an overflow.
template <class Z>
__device__ inline auto size(Z z) {
  return max_or_nan(fabs(real(z)), fabs(imag(z)));
}

template <class Z>
__device__ inline auto squared(Z z) {
  return real(z) * real(z) + imag(z) * imag(z);
}

template <class Z>
__device__ inline bool is_nan(Z z) {
  return real(z) != real(z) || imag(z) != imag(z);
}

__device__ inline Real infinity() { return __uint_as_float(0x7f800000u); }
__device__ inline Real not_a_number() { return __uint_as_float(0x7fc00000u); }
