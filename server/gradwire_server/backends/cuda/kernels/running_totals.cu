// cumsum and cumprod of real and complex numbers, which end as NumPy's do at zeros, infinities and overflows.
//
// NumPy goes from left to right, so a total that reaches a limit stays there: 0 or inf for a product, and ±inf for a
// sum. It becomes NaN only at an element that is at the other limit. A tree would multiply 0 by a part that overflowed
// by itself. So here the totals have a range that nothing overflows, and are rounded only as they are stored. Each row
// is then settled, from the first result that is at a limit.
#include "numbers.cuh"
#include "running_totals.cuh"

// The parts of complex numbers are summed as separate rows.
struct SumRules {
  using Element = Real;
  static constexpr int PARTS = IS_COMPLEX ? 2 : 1;

  __device__ static Real step(Real total, Real x) { return total + x; }
  __device__ static bool is_at(int limit, Real x) { return x == settled(limit, x); }
  __device__ static Real settled(int limit, Real) { return limit ? infinity() : -infinity(); }
  __device__ static Real undefined() { return not_a_number(); }
};

#if IS_SINGLE
struct Sum {
  double sum = -0.0;  // adding it changes no zero's sign

  __device__ static Sum of(float x) { return {x}; }
  __device__ float value() const { return float(sum); }
  __device__ friend Sum join(Sum a, Sum b) { return {a.sum + b.sum}; }
};
#else
// Huge elements, inf and NaN are summed apart, scaled down. The others carry their rounding errors along, so that a
// result hardly depends on the tree, and the totals of positive numbers do not step back where two threads meet.
struct Sum {
  double sum = -0.0, error = 0, huge = 0;

  __device__ static Sum of(double x) { return fabs(x) < 0x1p900 ? Sum{x, 0, 0} : Sum{0, 0, x * 0x1p-64}; }
  __device__ double value() const {
    double rest = error == 0 ? sum : sum + error;
    return huge == 0 ? rest : huge * 0x1p64 + rest;
  }
  __device__ friend Sum join(Sum a, Sum b) {
    double sum = a.sum + b.sum, from_b = sum - a.sum;
    double lost = (a.sum - (sum - from_b)) + (b.sum - from_b);  // Knuth's two-sum
    return {sum, a.error + b.error + lost, a.huge + b.huge};
  }
};
#endif

struct ProductRules {
  using Element = T;
  static constexpr int PARTS = 1;

  __device__ static T step(T total, T x) { return total * x; }
  __device__ static bool is_at(int limit, T x) { return limit ? !(size(x) < infinity()) : size(x) == 0; }
#if IS_COMPLEX
  // Within three more factors, NumPy turns both parts of an infinite product into NaN.
  __device__ static T settled(int limit, T) { return limit ? undefined() : T(0); }
  __device__ static T undefined() { return {not_a_number(), not_a_number()}; }
#else
  __device__ static T settled(int limit, T exact) { return copysign(limit ? infinity() : Real(0), exact); }
  __device__ static T undefined() { return not_a_number(); }
#endif
};

// fraction · 2^exponent, with a fraction that can be multiplied by any other.
struct Product {
  Wide fraction = Wide(1);
  Index exponent = 0;
#if IS_COMPLEX
  Index padding = 0;
#endif

  __device__ static Product in_range(Wide fraction, Index exponent) {
    double magnitude = size(fraction);
    bool is_far = magnitude < 0x1p-256 || (magnitude > 0x1p256 && magnitude < double(infinity()));
    if (!is_far) return {fraction, exponent};
    int power = 0;
    frexp(magnitude, &power);
    return {scaled(fraction, -power), exponent + power};
  }
  __device__ static Product of(T x) { return in_range(Wide(x), 0); }
  __device__ T value() const {
    constexpr Index BEYOND_RANGE = 4096;
    return T(exponent ? scaled(fraction, int(greater(-BEYOND_RANGE, lesser(exponent, BEYOND_RANGE)))) : fraction);
  }
  __device__ friend Product join(Product a, Product b) {
    return in_range(a.fraction * b.fraction, a.exponent + b.exponent);
  }
};

// Where in a row a result, and an element, is first at each of the two limits.
struct Firsts {
  static constexpr Index NEVER = Index(1) << 62;
  Index result[2] = {NEVER, NEVER}, element[2] = {NEVER, NEVER};

  __device__ friend Firsts join(Firsts a, Firsts b) {
    return {{lesser(a.result[0], b.result[0]), lesser(a.result[1], b.result[1])},
            {lesser(a.element[0], b.element[0]), lesser(a.element[1], b.element[1])}};
  }
};

static_assert(sizeof(Product) <= PARTIAL_BYTES && sizeof(Firsts) <= PARTIAL_BYTES);

template <class Rules, class Total, class Element = typename Rules::Element>
__device__ void running_total(const Element* x, Element* y, Total* totals, Firsts* all_firsts, Segment segment, Index n,
                              Index stage) {
  Index row = segment.team.position, start = row / Rules::PARTS * n * Rules::PARTS + row % Rules::PARTS;
  auto load = [&](Index i) { return x[start + i * Rules::PARTS]; };
  auto result = [&](Index i) -> Element& { return y[start + i * Rules::PARTS]; };
  if (stage == IN_ORDER) {  // a short row has one thread, which does just what NumPy does
    Element total = Element(0);
    for (Index i = 0; i < segment.end; ++i) result(i) = total = i ? Rules::step(total, load(i)) : load(i);
    return;
  }

  Firsts firsts;
  if (stage == SETTLE) {
    firsts = segment.collected(all_firsts, segment.team.segments);
  } else {
    segment.scan(stage, totals, load, [&](Index i, Element total) {
#pragma unroll
      for (int limit = 0; limit < 2; ++limit) {
        if (Rules::is_at(limit, total)) firsts.result[limit] = lesser(firsts.result[limit], i);
        if (Rules::is_at(limit, load(i))) firsts.element[limit] = lesser(firsts.element[limit], i);
      }
      result(i) = total;
    });
    if (stage == TOTAL) return;
    firsts = segment.joined(firsts);
    if (stage == SCAN) return segment.leave(all_firsts, firsts);
  }

  int limit = firsts.result[1] < firsts.result[0];
  Index reached = lesser(firsts.result[0], firsts.result[1]), spoiled = limit ? firsts.element[0] : firsts.element[1];
  if (reached >= segment.end) return;
  segment.for_each_chunk([&](Index first, Index stop) {
    for (Index i = greater(first, reached + 1); i < stop; ++i) {
      result(i) = i >= spoiled || is_nan(result(i)) ? Rules::undefined() : Rules::settled(limit, result(i));
    }
  });
}

// `rows` counts each part of a complex sum.
KERNEL cumsum(const Real* x, Real* y, Sum* totals, Firsts* firsts, Index rows, Index n, Index size, Index segments,
              Index stage) {
  running_total<SumRules>(x, y, totals, firsts, Segment(rows, n, size, segments), n, stage);
}

KERNEL cumprod(const T* x, T* y, Product* totals, Firsts* firsts, Index rows, Index n, Index size, Index segments,
               Index stage) {
  running_total<ProductRules>(x, y, totals, firsts, Segment(rows, n, size, segments), n, stage);
}
