// float8 weights. Their rows are plain runs of bytes, so vectors lie along them.
#include "blocks.h"

namespace tp::TP_ISA {
namespace {

constexpr int N = kBand;
constexpr Index kGroup = 128;
// A code's bits, moved to the same places of a float16, are its value divided by this.
constexpr float kRaise = 256;

struct Pair {
  F32 halves[2];
};

// Two vectors of codes, each divided by `kRaise`.
template <class Count = Full>
TP_INLINE Pair lowered(const Byte* from, Count count = {}) {
  using Wide = Vec<std::uint16_t>;
  const auto codes = read<Vec<std::int8_t, 2 * N>>(from, count);
#if defined(__AVX512F__)
  const Wide bits = (Wide)_mm512_cvtepi8_epi16((__m256i)codes) << 7;
#elif defined(__AVX2__)
  const Wide bits = (Wide)_mm256_cvtepi8_epi16((__m128i)codes) << 7;
#else
  const Wide bits = (Wide)convert<std::int16_t>(codes) << 7;
#endif
  // The exponent's top bit is a copy of the sign. It becomes the carry from adding one to the
  // magnitude, which only NaN has.
  const Wide halves = bits ^ ((bits + 0x80) & 0x4000);
#if defined(__AVX512F__)
  const Shorts low = (Shorts)_mm512_castsi512_si256((__m512i)halves);
  const Shorts high = (Shorts)_mm512_extracti64x4_epi64((__m512i)halves, 1);
#elif defined(__AVX2__)
  const Shorts low = (Shorts)_mm256_castsi256_si128((__m256i)halves);
  const Shorts high = (Shorts)_mm256_extracti128_si256((__m256i)halves, 1);
#else
  const Shorts low = read<Shorts>(&halves);
  const Shorts high = read<Shorts>(reinterpret_cast<const Shorts*>(&halves) + 1);
#endif
  return {{widened(low, Half{}), widened(high, Half{})}};
}

TP_INLINE float scale_at(const BlockProduct& form, BlockRows w, Index row, Index weight) {
  const Index own = form.scale_count == 1 ? 0 : Index(std::size_t(weight) / kGroup);
  return read<float>(w.scales + row * form.scale_bytes + own * sizeof(float));
}

// For each of `Rows` rows of x and each row of the band, a vector whose lanes add up to their
// product. The rows of x are `stride` apart, and padded with zeros to whole pairs of vectors.
template <int Rows, int Columns>
TP_NOINLINE void multiply(const BlockProduct& form, const float* x, Index stride, BlockRows band,
                          F32* lanes) {
  const Index depth = form.depth;
  for (Index column = 0; column < N; column += Columns) {
    const Byte* const codes = band.blocks + column * depth;
    F32 totals[Rows][Columns] = {};
    for (Index first = 0; first < depth; first += kGroup) {
      F32 sums[Rows][Columns] = {};
      TP_UNROLL for (int line = 0; line < Columns * kGroup; line += 64) {
        prefetch<false, 3>(codes + first * Columns, (Columns - 1) * depth + 2048 + line);
      }
      each_vector<std::uint16_t>(smaller(kGroup, depth - first), [&](Index at, auto n) TP_LAMBDA {
        TP_UNROLL for (int j = 0; j < Columns; ++j) {
          const Pair own = lowered(codes + j * depth + first + at, n);
          TP_UNROLL for (int i = 0; i < 2 * Rows; ++i) {
            const F32 factors = read<F32>(x + i / 2 * stride + first + at + i % 2 * N);
            sums[i / 2][j] = multiply_add(own.halves[i % 2], factors, sums[i / 2][j]);
          }
        }
      });
      TP_UNROLL for (int j = 0; j < Columns; ++j) {
        const F32 scale = splat(scale_at(form, band, column + j, first));
        TP_UNROLL for (int r = 0; r < Rows; ++r) {
          totals[r][j] = multiply_add(sums[r][j] * kRaise, scale, totals[r][j]);
        }
      }
    }
    TP_UNROLL for (int r = 0; r < Rows; ++r) {
      TP_UNROLL for (int j = 0; j < Columns; ++j) lanes[r * N + column + j] = totals[r][j];
    }
  }
}

}  // namespace

void float8_few_rows(const BlockJob& job, const float* elements) {
  constexpr int kMostRows = kRegisters / 8;
  const Index depth = job.form.depth, rows = job.rows, stride = rounded_up(depth, 2 * N);
  const Block padded(rows * stride * sizeof(float));
  float* const x = as<float>(padded.data);
  for (Index r = 0; r < rows; ++r) {
    std::memset(x + (r + 1) * stride - 2 * N, 0, 2 * N * sizeof(float));
    std::memcpy(x + r * stride, elements + r * depth, depth * sizeof(float));
  }
  const auto multiply_band = [&](Index column) {
    F32 lanes[kMostRows * N];
    for (Index row = 0; row < rows; row += kMostRows) {
      const Index height = smaller<Index>(kMostRows, rows - row);
      with_count<kMostRows>(height, [&](auto tall) TP_LAMBDA {
        multiply<tall, tall == 1 ? 4 : 2>(job.form, x + row * stride, stride, job.band(column),
                                          lanes);
      });
      for (Index r = 0; r < height; ++r) {
        write(job.out + (row + r) * job.out_stride + column, fold_each(lanes + r * N, Plus{}),
              int(smaller<Index>(N, job.columns - column)));
      }
    }
  };
  const double cost = N * depth * (rows + 1) / 4.0;
  parallel_ranges(blocks_of(N, job.columns), cost, [&](Index begin, Index end) {
    for (Index band = begin; band < end; ++band) multiply_band(band * N);
  });
}

void float8_expand(const BlockProduct& form, float* to, Index stride, BlockRows band, Index first,
                   Index count) {
  const Index depth = form.depth;
  F32 scales{};
  each_vector<std::uint16_t>(count, [&](Index at, auto n) TP_LAMBDA {
    if (at % kGroup == 0) {
      for (int i = 0; i < N; ++i) scales[i] = scale_at(form, band, i, first + at);
    }
    F32 squares[2][N];
    TP_UNROLL for (int i = 0; i < N; ++i) {
      const Byte* const from = band.blocks + i * depth + first + at;
      prefetch(from, N * depth);
      const Pair own = lowered(from, n);
      squares[0][i] = own.halves[0], squares[1][i] = own.halves[1];
    }
    for (int half = 0; half < 2; ++half) {
      transpose(squares[half]);
      TP_UNROLL for (int i = 0; i < N; ++i) {
        const Index weight = at + half * N + i;
        if (std::is_same_v<decltype(n), Full> || weight < count) {
          write(to + weight * stride, squares[half][i] * kRaise * scales);
        }
      }
    }
  });
}

void float8_row(const BlockProduct& form, float* to, BlockRows row) {
  each_vector<float>(form.depth, [&](Index at, auto n) TP_LAMBDA {
    const int count = int(smaller<Index>(N, form.depth - at));
    write(to + at, lowered(row.blocks + at, count).halves[0] * kRaise * scale_at(form, row, 0, at),
          n);
  });
}

}  // namespace tp::TP_ISA
