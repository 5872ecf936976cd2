// With few rows of x, each group of a band is multiplied while it is still in registers.
#include "block_levels.h"

namespace tp::TP_ISA {
namespace {

// Calls `multiply(band, totals)` for each band, which leaves a vector for each row of x.
template <class Multiply>
void each_band(const BlockJob& job, Multiply multiply) {
  const double cost = kBand * job.form.depth * (job.rows + 1) / 4.0;
  parallel_ranges(blocks_of(kBand, job.columns), cost, [&](Index begin, Index end) {
    for (Index column = begin * kBand; column < end * kBand; column += kBand) {
      F32 totals[kMostFewRows];
      multiply(job.band(column), totals);
      const int count = int(smaller<Index>(kBand, job.columns - column));
      for (Index r = 0; r < job.rows; ++r) {
        float* const to = job.out + r * job.out_stride + column;
        count == kBand ? write(to, totals[r]) : write(to, totals[r], count);
      }
    }
  });
}

// Sums the groups' products for each row of x. `products(planes)` gives the function that adds one.
template <class F, bool IsOneRow, class Products>
TP_INLINE void sum_groups(const BlockJob& job, BlockRows band, F32* totals, Products products) {
  NextBand<F> next(job.form, band);
  const Index rows = job.rows;
  F32 only{};
  for (Index r = 0; r < rows; ++r) totals[r] = F32{};
  const auto visit = [&](Index group, const U32* planes, F32 scale, F32 bias) TP_LAMBDA {
    next.fetch_share();
    const auto product = products(group, planes, scale, bias);
    if constexpr (IsOneRow) {
      only = product(0, only);
    } else {
      TP_ROLLED for (Index r = 0; r < rows; ++r) totals[r] = product(r, totals[r]);
    }
  };
  F::decode(job.form, band, 0, job.form.depth, visit);
  if constexpr (IsOneRow) totals[0] = only;
}

template <class F, class Sums, bool HasLimbs, bool IsOneRow>
TP_NOINLINE void band_by_levels(const BlockJob& job, const Levels<F>& x, BlockRows band,
                                F32* totals) {
  using X = Levels<F>;
  constexpr Index kRecord = X::record_of(!HasLimbs);
  const Word* const all = x.at(0, 0);
  const Index strip_record = (IsOneRow ? 1 : job.rows) * kRecord;
  const auto products = [&](Index group, const U32* planes, F32 scale, F32 bias) TP_LAMBDA {
    const Word* const first = all + X::offset_of(group, strip_record);
    return [=](Index row, F32 total) TP_LAMBDA {
      const Word* const own = first + row * kRecord;
      const auto product = [&](const Word* limb) TP_LAMBDA {
        const U32 start = Sums::kNeedsStart ? splat(limb[X::kStart]) : U32{};
        return convert<float>((I32)group_sum<F, Sums>(
            start, planes, [&](int p) TP_LAMBDA { return limb + p * kBand; }));
      };
      const Word* const lowest = own + X::kLimbs;
      const Word* limb = lowest + (HasLimbs ? own[X::kCount] - 1 : 0) * X::kLimb;
      F32 sum = product(limb);
      while (limb != lowest) sum = multiply_add(sum, splat(256.0f), product(limb -= X::kLimb));
      if constexpr (F::kHasBiases) total = multiply_add(bias, splat_float(own + X::kSum), total);
      return multiply_add(sum * splat_float(own + X::kStep), scale, total);
    };
  };
  sum_groups<F, IsOneRow>(job, band, totals, products);
}

// Whether every group was split, into few enough limbs.
template <class F>
bool is_worth_it(const Levels<F>& x, Index rows, Index groups) {
  constexpr Index kMostOnAverage = 7;
  Index total = 0;
  for (Index r = 0; r < rows; ++r) {
    for (Index g = 0; g < groups; ++g) {
      const Index count = x.at(r, g)[Levels<F>::kCount];
      if (count > Levels<F>::kMostLimbs) return false;
      total += count;
    }
  }
  return total <= kMostOnAverage * rows * groups;
}

template <class F, class Sums>
bool by_levels(const BlockJob& job, const float* elements) {
  // Without an instruction for products of bytes, five of them cost more than one of floats.
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
  constexpr Index kMostSplitRows = !Sums::kTakesLimbs ? 0 : Sums::kIsWide ? 3 : 1;
#else
  constexpr Index kMostSplitRows = 0;
#endif
  const bool rounds = job.form.rounds_x, is_one = job.rows == 1;
  if (!rounds && job.rows > kMostSplitRows) return false;
  const Levels<F> x(elements, job.rows, job.form.depth, rounds, job.rows);
  if (!rounds && !is_worth_it(x, job.rows, job.form.depth / F::kGroup)) return false;
  auto multiply =
      is_one ? band_by_levels<F, Sums, false, true> : band_by_levels<F, Sums, false, false>;
  // Those that can never run are not compiled, which takes long.
  if constexpr (kMostSplitRows > 0) {
    if (!rounds) {
      multiply = is_one ? band_by_levels<F, Sums, true, true>
                        : band_by_levels<F, Sums, true, kMostSplitRows == 1>;
    }
  }
  each_band(job, [&](BlockRows band, F32* totals) { multiply(job, x, band, totals); });
  return true;
}

template <class F>
TP_NOINLINE void band_by_floats(const BlockJob& job, const float* x, BlockRows band, F32* totals) {
  constexpr int kPart = kRegisters / 2;
  const Index rows = job.rows, depth = job.form.depth;
  NextBand<F> next(job.form, band);
  for (Index r = 0; r < rows; ++r) totals[r] = F32{};
  const auto visit = [&](Index group, const U32* planes, F32 scale, F32 bias) TP_LAMBDA {
    next.fetch_share();
    TP_UNROLL for (int first = 0; first < F::kGroup; first += kPart) {
      F32 weights[kPart];
      TP_UNROLL for (int i = 0; i < kPart; ++i) {
        weights[i] = level_of<F>(planes, first + i);
        if constexpr (F::kHasBiases) weights[i] = multiply_add(weights[i], scale, bias);
      }
      const float* own = x + group * F::kGroup + first;
      TP_ROLLED for (Index r = 0; r < rows; ++r, own += depth) {
        F32 sums[2] = {weights[0] * own[0], weights[1] * own[1]};
        TP_UNROLL for (int i = 2; i < kPart; ++i) {
          sums[i % 2] = multiply_add(weights[i], splat(own[i]), sums[i % 2]);
        }
        const F32 sum = sums[0] + sums[1];
        totals[r] = F::kHasBiases ? totals[r] + sum : multiply_add(sum, scale, totals[r]);
      }
    }
  };
  F::decode(job.form, band, 0, depth, visit);
}

}  // namespace

bool few_rows_by_levels(const BlockJob& job, const float* x) {
  return with_sums(job.form.format, [&](auto f, auto sums) {
    return by_levels<decltype(f), decltype(sums)>(job, x);
  });
}

void few_rows_by_floats(const BlockJob& job, const float* x) {
  const auto multiply =
      with_codes(job.form.format, [](auto f) { return &band_by_floats<decltype(f)>; });
  each_band(job, [&](BlockRows band, F32* totals) { multiply(job, x, band, totals); });
}

}  // namespace tp::TP_ISA
