// With many rows of x, bands are first decoded into panels, of floats or of codes.
#include "block_levels.h"
#include "matmul.h"

namespace tp::TP_ISA {
namespace {

constexpr Index kPanel = kTileColumns<float>;
// Blocks of the depth begin where those of every format do.
constexpr Index kDepthUnit = 256;
// Tiles of codes are compiled for even heights only.
constexpr int kRowUnit = 2;

// Calls `compute(row, height, column, width)` on pieces of the output, which are made shorter until
// every thread has a few.
template <class Compute>
void each_piece(const BlockJob& job, Index most_rows, Index width, double cost_of_row,
                Compute compute) {
  const Index across = blocks_of(width, job.columns), threads = thread_count();
  Index height = even_blocks(job.rows, most_rows, kTileRows);
  while (height > 16 * kTileRows && across * blocks_of(height, job.rows) % threads != 0 &&
         across * blocks_of(height, job.rows) < 4 * threads) {
    height = rounded_up(height / 2, kTileRows);
  }
  const double cost = (height * cost_of_row + 0.5) * width * job.form.depth;
  parallel_ranges(blocks_of(height, job.rows) * across, cost, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const Index row = i / across * height, column = i % across * width;
      compute(row, smaller(height, job.rows - row), column, smaller(width, job.columns - column));
    }
  });
}

// Keeps the compiler from regrouping a sum of integers, for which it has too few registers.
TP_INLINE void settle([[maybe_unused]] U32& partial) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(partial));
#endif
}

// A panel has, for each group, a row of words for each plane, then one of scales and one of biases.
template <class F>
constexpr Index kGroupWords = (F::kPlanes + 1 + F::kHasBiases) * kPanel;

template <class F>
TP_NOINLINE void fill_codes(Word* to, const BlockProduct& form, BlockRows band, Index first,
                            Index count) {
  NextBand<F> next(form, band, first);
  const auto visit = [&](Index group, const U32* planes, F32 scale, F32 bias) TP_LAMBDA {
    next.fetch_share();
    Word* const own = to + (group - first / F::kGroup) * kGroupWords<F>;
    TP_UNROLL for (int p = 0; p < F::kPlanes; ++p) write(own + p * kPanel, planes[p]);
    write(own + F::kPlanes * kPanel, scale);
    if constexpr (F::kHasBiases) write(own + (F::kPlanes + 1) * kPanel, bias);
  };
  F::decode(form, band, first, count, visit);
}

// Adds to `totals`, whose rows are a panel wide.
template <class F, class Sums, int Rows>
TP_NOINLINE void tile(const Levels<F>& x, Index row, Index first_group, Index groups,
                      const Word* panel, float* totals) {
  using X = Levels<F>;
  constexpr int N = kBand, V = kTileVectors;
  const Index stride = x.stride;
  for (Index g = 0; g < groups; ++g, panel += kGroupWords<F>) {
    const Word* const own = x.at(row, first_group + g);
    const auto start = [&](int r) TP_LAMBDA {
      return F::kZero ? splat(own[r * stride + X::kLimbs + X::kStart]) : U32{};
    };
    U32 sums[Rows][V];
    TP_UNROLL for (int first = 0; first < F::kPlanes; first += Sums::kRun) {
      U32 partials[Rows][V];
      TP_UNROLL for (int r = 0; r < Rows; ++r) {
        TP_UNROLL for (int v = 0; v < V; ++v) partials[r][v] = Sums::kIsWide ? start(r) : U32{};
      }
      TP_UNROLL for (int p = first; p < first + Sums::kRun; ++p) {
        U32 codes[V];
        TP_UNROLL for (int v = 0; v < V; ++v) codes[v] = read<U32>(panel + p * kPanel + v * N);
        TP_UNROLL for (int r = 0; r < Rows; ++r) {
          const U32 levels = splat(own[r * stride + X::kLimbs + p * N]);
          TP_UNROLL for (int v = 0; v < V; ++v) {
            partials[r][v] = Sums::add(partials[r][v], codes[v], levels);
            settle(partials[r][v]);
          }
        }
      }
      TP_UNROLL for (int r = 0; r < Rows; ++r) {
        TP_UNROLL for (int v = 0; v < V; ++v) {
          sums[r][v] = Sums::kIsWide ? partials[r][v]
                                     : (first ? sums[r][v] : start(r)) +
                                           pair_products(partials[r][v], splat(0x10001u));
        }
      }
    }
    const Word* const scales = panel + F::kPlanes * kPanel;
    TP_UNROLL for (int r = 0; r < Rows; ++r) {
      const F32 step = splat_float(own + r * stride + X::kStep);
      TP_UNROLL for (int v = 0; v < V; ++v) {
        float* const place = totals + r * kPanel + v * N;
        F32 total = read<F32>(place);
        if constexpr (F::kHasBiases) {
          total = multiply_add(read<F32>(scales + kPanel + v * N),
                               splat_float(own + r * stride + X::kSum), total);
        }
        write(place, multiply_add(convert<float>((I32)sums[r][v]) * step, read<F32>(scales + v * N),
                                  total));
      }
    }
  }
}

template <class F, class Sums>
void by_levels(const BlockJob& job, const float* elements) {
  // A panel of this depth and this many rows of x stay in the second-level cache.
  constexpr Index kBlockDepth = 2048, kBlockRows = 48 * kTileRows;
  constexpr Index kPanelWords = kBlockDepth / F::kGroup * kGroupWords<F>;
  const Index depth = job.form.depth, most = even_blocks(depth, kBlockDepth, kDepthUnit);
  const Levels<F> x(elements, job.rows, depth, true, kRowUnit);
  const auto compute = [&](Index row, Index height, Index column, Index width) {
    const Index padded = rounded_up(height, kRowUnit);
    Word* const panel = as<Word>(scratch((kPanelWords + padded * kPanel) * sizeof(Word)));
    float* const totals = reinterpret_cast<float*>(panel + kPanelWords);
    std::memset(totals, 0, padded * kPanel * sizeof(float));
    if (width <= kPanel - kBand) std::memset(panel, 0, kPanelWords * sizeof(Word));
    for (Index first = 0; first < depth; first += most) {
      const Index count = smaller(most, depth - first);
      for (Index at = 0; at < width; at += kBand) {
        fill_codes<F>(panel + at, job.form, job.band(column + at), first, count);
      }
      for (Index r = 0; r < padded; r += kTileRows) {
        with_count<kTileRows / kRowUnit>((padded - r) / kRowUnit, [&](auto units) TP_LAMBDA {
          tile<F, Sums, units * kRowUnit>(x, row + r, first / F::kGroup, count / F::kGroup, panel,
                                          totals + r * kPanel);
        });
      }
    }
    unpack(Matrix<float>{job.out + row * job.out_stride + column, job.out_stride, 1}, totals,
           kPanel, height, width);
  };
  each_piece(job, kBlockRows, kPanel, 1 / 32.0, compute);
}

template <class F>
void expand_codes(const BlockProduct& form, float* to, Index stride, BlockRows band, Index first,
                  Index count) {
  NextBand<F> next(form, band, first);
  const auto visit = [&](Index group, const U32* planes, F32 scale, F32 bias) TP_LAMBDA {
    next.fetch_share();
    float* own = to + (group * F::kGroup - first) * stride;
    TP_UNROLL for (int i = 0; i < F::kGroup; ++i, own += stride) {
      // The product is exact, so it does not matter whether it is rounded before the sum.
      const F32 level = level_of<F>(planes, i);
      write(own, F::kHasBiases ? multiply_add(level, scale, bias) : level * scale);
    }
  };
  F::decode(form, band, first, count, visit);
}

}  // namespace

void BlockProduct::expand(float* to, Index stride, BlockRows band, Index first, Index count) const {
  if (format == Format::E4m3) return float8_expand(*this, to, stride, band, first, count);
  with_codes(format,
             [&](auto f) { expand_codes<decltype(f)>(*this, to, stride, band, first, count); });
}

void packed_by_levels(const BlockJob& job, const float* x) {
  with_sums(job.form.format,
            [&](auto f, auto sums) { by_levels<decltype(f), decltype(sums)>(job, x); });
}

void packed_by_floats(const BlockJob& job, const float* x) {
  using Sizes = Packed<float>;
  const Index depth = job.form.depth, most = even_blocks(depth, Sizes::kMostWords, kDepthUnit);
  // Few rows are soon done with a panel, which is then best used while it is hot.
  const bool is_narrow = job.rows <= 8 * kTileRows || job.columns < 1024 * thread_count();
  const Index most_width = is_narrow ? 64 : 128;
  const auto compute = [&](Index row, Index height, Index column, Index width) {
    float* const block = as<float>(scratch(most * most_width * sizeof(float)));
    for (Index first = 0; first < depth; first += most) {
      const Index count = smaller(most, depth - first);
      for (Index at = 0; at < width; at += kBand) {
        job.form.expand(block + at / kPanel * kPanel * count + at % kPanel, kPanel,
                        job.band(column + at), first, count);
      }
      stop_if_asked();
      for (Index r = row; r < row + height; r += kTileRows) {
        for (Index at = 0; at < width; at += kPanel) {
          multiply_panel<float>({const_cast<float*>(x) + r * depth + first, depth, 1},
                                smaller<Index>(kTileRows, row + height - r), block + at * count,
                                kPanel, count, job.out + r * job.out_stride + column + at,
                                job.out_stride, smaller(kPanel, width - at), first > 0);
        }
      }
    }
  };
  each_piece(job, 1024, most_width, 1 / 16.0, compute);
}

}  // namespace tp::TP_ISA
