// With many rows of x, bands are first decoded into panels, of floats or of codes.
#include "block_levels.h"
#include "lookahead.h"
#include "matmul.h"

namespace tp::TP_ISA {
namespace {

constexpr Index kPanel = kTileColumns<float>;
// Blocks of the depth begin where those of every format do.
constexpr Index kDepthUnit = 256;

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

// A panel has, for each group, a row of words for each plane, then one of scales and one of biases.
template <class F>
constexpr Index kGroupWords = (F::kPlanes + 1 + F::kHasBiases) * kCodePanel;

template <class F>
TP_NOINLINE void fill_codes(Word* to, const BlockProduct& form, BlockRows band, Index first,
                            Index count) {
  const auto visit = [&](Index group, const U32* planes, F32 scale, F32 bias) TP_LAMBDA {
    Word* const own = to + (group - first / F::kGroup) * kGroupWords<F>;
    TP_UNROLL for (int p = 0; p < F::kPlanes; ++p) write(own + p * kCodePanel, planes[p]);
    write(own + F::kPlanes * kCodePanel, scale);
    if constexpr (F::kHasBiases) write(own + (F::kPlanes + 1) * kCodePanel, bias);
  };
  F::decode(form, band, first, count, visit);
}

// A part of the output, and the groups of the depth that are to be added to it.
struct Patch {
  float* out;
  Index out_stride, height, width, first_group, groups;
};

// A tile advances its lookaheads once in this many groups.
constexpr Index kTurnGroups = 4;

template <class F, class Sums, int Rows>
TP_NOINLINE void multiply_tile(const Word* strip, const Patch& tile, const Word* panel,
                               Lookahead& next_x, Lookahead& next_codes) {
  using X = Levels<F>;
  constexpr int N = kBand, V = kCodeVectors;
  constexpr Index kRecord = X::record_of(true);
  F32 totals[Rows][V] = {};
  const auto each_result = [&](auto visit) TP_LAMBDA {
    TP_UNROLL for (int r = 0; r < Rows; ++r) {
      TP_UNROLL for (int v = 0; v < V; ++v) {
        if (r >= tile.height || v * N >= tile.width) continue;
        float* const place = tile.out + r * tile.out_stride + v * N;
        const Index left = tile.width - v * N;
        left >= N ? visit(totals[r][v], place, Full{}) : visit(totals[r][v], place, int(left));
      }
    }
  };
  if (tile.first_group > 0) {
    each_result([](F32& total, float* place, auto n) TP_LAMBDA { total = read<F32>(place, n); });
  }
  for (Index g = tile.first_group, end = g + tile.groups; g < end; ++g, panel += kGroupWords<F>) {
    if (g % kTurnGroups == 0) next_x.advance(), next_codes.advance();
    const Word* const own = strip + X::offset_of(g, kTileRows * kRecord);
    const auto start = [&](int r) TP_LAMBDA {
      return Sums::kNeedsStart ? splat(own[r * kRecord + X::kLimbs + X::kStart]) : U32{};
    };
    U32 sums[Rows][V];
    TP_UNROLL for (int first = 0; first < F::kPlanes; first += Sums::kRun) {
      U32 partials[Rows][V];
      TP_UNROLL for (int r = 0; r < Rows; ++r) {
        TP_UNROLL for (int v = 0; v < V; ++v) partials[r][v] = Sums::kIsWide ? start(r) : U32{};
      }
      TP_UNROLL for (int p = first; p < first + Sums::kRun; ++p) {
        U32 codes[V];
        TP_UNROLL for (int v = 0; v < V; ++v) codes[v] = read<U32>(panel + p * kCodePanel + v * N);
        TP_UNROLL for (int r = 0; r < Rows; ++r) {
          const U32 levels = splat(own[r * kRecord + X::kLimbs + p * N]);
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
    const Word* const scales = panel + F::kPlanes * kCodePanel;
    TP_UNROLL for (int r = 0; r < Rows; ++r) {
      const F32 step = splat_float(own + r * kRecord + X::kStep);
      TP_UNROLL for (int v = 0; v < V; ++v) {
        F32& total = totals[r][v];
        if constexpr (F::kHasBiases) {
          total = multiply_add(read<F32>(scales + kCodePanel + v * N),
                               splat_float(own + r * kRecord + X::kSum), total);
        }
        total =
            multiply_add(convert<float>((I32)sums[r][v]) * step, read<F32>(scales + v * N), total);
      }
    }
  }
  each_result([](F32& total, float* place, auto n) TP_LAMBDA { write(place, total, n); });
}

// Decodes a block of the matrix into panels, and passes strips of x over them. Meanwhile the next
// strip and the next block are fetched, so that neither is waited for.
template <class F, class Sums>
void by_levels(const BlockJob& job, const float* elements) {
  // The panels stay in the second-level cache. Few rows are soon done with them, and fewer panels
  // then leave more of the matrix to be fetched behind the arithmetic.
  constexpr Index kBlockDepth = 2048;
  const Index most_width = (job.rows <= 8 * kTileRows ? 1 : 4) * kCodePanel;
  const Index depth = job.form.depth, most = even_blocks(depth, kBlockDepth, kDepthUnit);
  const Index panel_words = most / F::kGroup * kGroupWords<F>;
  const Levels<F> x(elements, job.rows, depth, true, kTileRows);
  const auto compute = [&](Index row, Index height, Index column, Index width) {
    const Index panels = blocks_of(kCodePanel, width), strips = blocks_of(kTileRows, height);
    Word* const block = as<Word>(scratch(panels * panel_words * sizeof(Word)));
    if (blocks_of(kBand, width) % kCodeVectors) {
      std::memset(block + (panels - 1) * panel_words, 0, panel_words * sizeof(Word));
    }
    for (Index first = 0; first < depth; first += most) {
      const Index count = smaller(most, depth - first), groups = count / F::kGroup;
      for (Index at = 0; at < width; at += kBand) {
        fill_codes<F>(block + at / kCodePanel * panel_words + at % kCodePanel, job.form,
                      job.band(column + at), first, count);
      }
      stop_if_asked();
      const Index next = first + most < depth ? first + most : 0;
      const Index turns = panels * blocks_of(kTurnGroups, groups);
      Lookahead next_codes(
          job.ahead(next ? column : column + width, next / F::kWeights * F::kBytes), most_width,
          job.form.row_bytes, smaller(most, depth - next) / F::kWeights * F::kBytes,
          strips * turns);
      for (Index r = row; r < row + height; r += kTileRows) {
        const Index tall = smaller<Index>(kTileRows, row + height - r);
        const bool is_last = r + tall == row + height;
        const Word* const strip = x.at(r, 0);
        const Index strip_bytes = blocks_of(kBand, groups) * kTileRows * x.record * sizeof(Word);
        Lookahead next_x(x.at(is_last ? row : r + tall, (is_last ? next : first) / F::kGroup),
                         strips > 8, strip_bytes, strip_bytes, turns);
        for (Index at = 0; at < width; at += kCodePanel) {
          const Patch tile{job.out + r * job.out_stride + column + at,
                           job.out_stride,
                           tall,
                           width - at,
                           first / F::kGroup,
                           groups};
          with_count<kTileRows / kRowUnit>(blocks_of(kRowUnit, tall), [&](auto units) TP_LAMBDA {
            multiply_tile<F, Sums, units * kRowUnit>(
                strip, tile, block + at / kCodePanel * panel_words, next_x, next_codes);
          });
        }
      }
    }
  };
  each_piece(job, 1024, most_width, 1 / 32.0, compute);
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
