// The reductions. Each turns an element into a State, merges States in any order, and writes the
// last. The States of a long reduction's parts meet as Totals, which keep growing past 2^24 terms.
#pragma once

#include "dtype_codes.cuh"
#include "functions.cuh"
#include "keys.cuh"
#include "strided_indexing.cuh"

namespace tp {

struct FoldSettings {
  int64 seeks_least;
  DTypeCode out_dtype, centre_dtype;
  double divisor;
};

// What a fold knows of one output element.
struct FoldTarget {
  void* out;
  const void* centres;
  int64 at;
  FoldSettings settings;

  template <class F>
  TP_DEVICE F centre() const {
    return read_float<F>(centres, settings.centre_dtype, at);
  }
};

// fraction * 2^exponent. The exponents of one part of a reduction sum to less than 2^31.
template <class F>
struct Unbounded {
  F fraction;
  If<sizeof(F) == 4, int32, int64> exponent;

  template <class G>
  TP_DEVICE operator Unbounded<G>() const {
    return {fraction, exponent};
  }
};

namespace fold {

template <class T>
struct sum {
  using State = If<kIsFloat<T>, Wide<T>, uint64>;
  using Total = If<kIsFloat<T>, double, uint64>;
  TP_DEVICE explicit sum(const FoldTarget&) {}
  TP_DEVICE static State identity() { return 0; }
  TP_DEVICE State of(T x, int64) const { return convert<State>(x); }
  template <class S>
  TP_DEVICE static S merge(S a, S b) {
    return a + b;
  }
  TP_DEVICE static void write(const FoldTarget& to, Total total) {
    if constexpr (kIsFloat<T>) {
      const double divisor = to.settings.divisor;
      write_float(to.out, to.settings.out_dtype, to.at, divisor == 1 ? total : total / divisor);
    } else {
      static_cast<uint64*>(to.out)[to.at] = total;
    }
  }
};

template <class T>
struct integer_prod : sum<T> {
  TP_DEVICE explicit integer_prod(const FoldTarget& target) : sum<T>(target) {}
  TP_DEVICE static uint64 identity() { return 1; }
  TP_DEVICE static uint64 merge(uint64 a, uint64 b) { return a * b; }
};

// With the exponents summed apart from the fractions, no partial product leaves the range.
template <class T>
struct float_prod {
  using State = Unbounded<Wide<T>>;
  using Total = Unbounded<double>;
  TP_DEVICE explicit float_prod(const FoldTarget&) {}
  TP_DEVICE static State identity() { return {1, 0}; }
  TP_DEVICE State of(T x, int64) const {
    int exponent;
    const Wide<T> fraction = math::frexp(widen(x), &exponent);
    return {fraction, exponent};
  }
  template <class F>
  TP_DEVICE static Unbounded<F> merge(Unbounded<F> a, Unbounded<F> b) {
    const F product = a.fraction * b.fraction;
    const bool is_low = math::fabs(product) < F(0.5);
    return {is_low ? 2 * product : product, a.exponent + b.exponent - is_low};
  }
  TP_DEVICE static void write(const FoldTarget& to, Total total) {
    const int power = int(total.exponent < -4096 ? -4096 : lesser<int64>(total.exponent, 4096));
    write_float(to.out, to.settings.out_dtype, to.at, ::ldexp(total.fraction, power));
  }
};

template <class T>
struct prod : If<kIsFloat<T>, float_prod<T>, integer_prod<T>> {
  using Base = If<kIsFloat<T>, float_prod<T>, integer_prod<T>>;
  TP_DEVICE explicit prod(const FoldTarget& target) : Base(target) {}
};

// The centre is the mean.
template <class T>
struct squares : sum<T> {
  Wide<T> mean;
  TP_DEVICE explicit squares(const FoldTarget& target)
      : sum<T>(target), mean(target.centre<Wide<T>>()) {}
  TP_DEVICE Wide<T> of(T x, int64) const { return (widen(x) - mean) * (widen(x) - mean); }
};

// The centre is the maximum.
template <class T>
struct logsumexp : sum<T> {
  Wide<T> shift;
  TP_DEVICE explicit logsumexp(const FoldTarget& target)
      : sum<T>(target), shift(target.centre<Wide<T>>()) {
    if (!math::is_finite(shift)) shift = 0;
  }
  TP_DEVICE Wide<T> of(T x, int64) const { return math::exp(widen(x) - shift); }
  TP_DEVICE static void write(const FoldTarget& to, double total) {
    write_float(to.out, to.settings.out_dtype, to.at,
                math::log(Wide<T>(total)) + logsumexp(to).shift);
  }
};

// The least element is the greatest with its key's bits flipped. NaN wins either way.
template <class T>
struct extreme {
  using State = Key<T>;
  using Total = State;
  Key<T> flip;
  TP_DEVICE explicit extreme(const FoldTarget& target)
      : flip(target.settings.seeks_least ? kLastKey<T> : 0) {}
  TP_DEVICE static State identity() { return 0; }
  TP_DEVICE State of(T x, int64) const { return is_nan(x) ? kLastKey<T> : key_of(x) ^ flip; }
  TP_DEVICE static State merge(State a, State b) { return a > b ? a : b; }
  TP_DEVICE static void write(const FoldTarget& to, State key) {
    static_cast<T*>(to.out)[to.at] = element_of<T>(key ^ extreme(to).flip);
  }
};

struct Candidate {
  uint64 key, position;
};

template <class T>
struct locate : extreme<T> {
  using State = Candidate;
  using Total = State;
  TP_DEVICE explicit locate(const FoldTarget& target) : extreme<T>(target) {}
  TP_DEVICE static State identity() { return {0, ~uint64(0)}; }
  TP_DEVICE State of(T x, int64 position) const {
    return {is_nan(x) ? kLastKey<T> : rank_of(x) ^ this->flip, uint64(position)};
  }
  TP_DEVICE static State merge(State a, State b) {
    const Key<T> held = Key<T>(a.key), offered = Key<T>(b.key);
    return offered > held || (offered == held && b.position < a.position) ? b : a;
  }
  TP_DEVICE static void write(const FoldTarget& to, State best) {
    static_cast<uint64*>(to.out)[to.at] = best.position;
  }
};

}  // namespace fold

}  // namespace tp
