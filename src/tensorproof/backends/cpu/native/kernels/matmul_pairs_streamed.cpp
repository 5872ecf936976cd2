// Tens of bfloat16 rows by bfloat16 weights whose columns are dense, as in a step of a batch.
//
// The rows lie across the lanes. So the weights need no packing: each pair is broadcast from where
// it lies, and memory is read once, at an even pace, behind the arithmetic.
#include "matmul.h"
#include "pairs.h"

namespace tp::TP_ISA {

#if defined(__AVX512F__)
namespace {

constexpr int N = kLanes<float>;
// The terms in a cache line of weights, and in a run that is summed before it joins its total.
constexpr Index kLine = 2 * N, kRun = 64 * kLine;

template <int Vectors>
struct StreamedPairs : Matmul<float> {
  static constexpr int kLanesOfRows = Vectors * N, kStreams = Vectors < 4 ? 8 : 6;
  // With one vector of rows, the totals are too few to hide the instruction's latency.
  static constexpr int kPhases = Vectors == 1 ? 2 : 1;
  using Totals = Tile<kStreams, kPhases * Vectors, float>;
  const Index padded_depth = rounded_up(depth, kLine);

  using Matmul::Matmul;

  // `line(s)` is the next line of stream s.
  template <class Line>
  static TP_INLINE void add_line(Totals& tile, const float* x, Line line) {
    TP_UNROLL for (int word = 0; word < N; ++word) {
      F32 rows[Vectors];
      TP_UNROLL for (int v = 0; v < Vectors; ++v) rows[v] =
          read<F32>(x + word * kLanesOfRows + v * N);
      TP_UNROLL for (int s = 0; s < kStreams; ++s) {
        F32* const totals = tile.totals[s] + word % kPhases * Vectors;
        if constexpr (Vectors == 1) {
          asm("vdpbf16ps %2%{1to16%}, %1, %0"
              : "+v"(totals[0])
              : "v"(rows[0]), "m"(*reinterpret_cast<const BFloat16(*)[2]>(line(s) + 2 * word)));
        } else {
          const F32 pair = splat(read<float>(line(s) + 2 * word));
          TP_UNROLL for (int v = 0; v < Vectors; ++v) totals[v] =
              DotOfPairs{}(rows[v], pair, totals[v]);
        }
        keep_order();
      }
    }
  }

  // Adds the terms from `first` to `last` of each column to its results.
  TP_NOINLINE void add_run(const float* x, const BFloat16* const* columns, Index first, Index last,
                           float* const* results, Least& least) const {
    const BFloat16* runs[kStreams];
    TP_UNROLL for (int s = 0; s < kStreams; ++s) runs[s] = columns[s];
    Totals tile;
    CheckedLoader loader(least);
    Index k = first;
    TP_ROLLED for (; k + kLine <= last; k += kLine) {
      TP_UNROLL for (int s = 0; s < kStreams; ++s) {
        fetch_ahead(runs[s] + k);
        loader.load(runs[s] + k, Full{});
        keep_order();
      }
      add_line(tile, x + k / 2 * kLanesOfRows, [&](int s) TP_LAMBDA { return runs[s] + k; });
    }
    if (k < last) {
      alignas(64) BFloat16 ends[kStreams][kLine];
      TP_UNROLL for (int s = 0; s < kStreams; ++s)
          write(ends[s], loader.load(runs[s] + k, int(last - k)));
      add_line(tile, x + k / 2 * kLanesOfRows, [&](int s) TP_LAMBDA { return ends[s]; });
    }
    TP_UNROLL for (int s = 0; s < kStreams; ++s) {
      TP_UNROLL for (int v = 0; v < Vectors; ++v) {
        F32 total = tile.totals[s][v];
        if constexpr (kPhases == 2) total += tile.totals[s][1];
        write(results[s] + v * N, first > 0 ? total + read<F32>(results[s] + v * N) : total);
      }
    }
  }

  // Each column is judged alone, so its bits do not depend on which others share its task.
  TP_NOINLINE void widen_the_smallest(const Piece& piece, const Least& least_of_a,
                                      float* results) const {
    const Index stride = padded_depth + N;
    const Block x(rows * stride * sizeof(float));
    a.pack_into(as<float>(x.data), stride, piece.a, rows, depth);
    for (Index column = 0; column < piece.columns; ++column, results += kLanesOfRows) {
      const BFloat16* const weights = as<BFloat16>(b.at(piece.b, 0, column));
      Least least;
      {
        CheckedLoader loader(least);
        each_vector<std::uint16_t>(depth,
                                   [&](Index k, auto n) TP_LAMBDA { loader.load(weights + k, n); });
      }
      for (Index k = 0; k < depth && least.may_underflow_with(least_of_a); k += kRun) {
        multiply_by_rows(as<float>(x.data) + k, stride, rows, weights + k, 0, 1,
                         smaller(kRun, depth - k), results, 1, k > 0);
      }
    }
  }

  void compute(const Piece& piece, float* x) const {
    // A row for each column, and one that takes what is computed for no column.
    float* const results = x + padded_depth / 2 * kLanesOfRows;
    Least least_of_a, least_of_b;
    std::memset(results - N * kLanesOfRows, 0, N * kLanesOfRows * sizeof(float));
    pack_columns(x, kLanesOfRows, as<BFloat16>(piece.a), a.down, depth, rows, least_of_a);
    // Memory is fastest for several streams far apart.
    const Index part = blocks_of(kStreams, piece.columns);
    for (Index i = 0; i < part; ++i) {
      const BFloat16* weights[kStreams];
      float* places[kStreams];
      for (int s = 0; s < kStreams; ++s) {
        weights[s] = as<BFloat16>(b.at(piece.b, 0, smaller(s * part + i, piece.columns - 1)));
        places[s] = results + smaller(s * part + i, piece.columns) * kLanesOfRows;
      }
      for (Index k = 0; k < depth; k += kRun)
        add_run(x, weights, k, smaller(k + kRun, depth), places, least_of_b);
    }
    if (least_of_a.may_underflow_with(least_of_b)) widen_the_smallest(piece, least_of_a, results);
    for (Index column = 0; column < piece.columns; column += N) {
      alignas(64) float turned[kLanesOfRows * N];
      const Index count = smaller<Index>(N, piece.columns - column);
      pack(turned, N, Matrix<float>{results + column * kLanesOfRows, 1, kLanesOfRows}, rows, count);
      c.unpack_from(c.at(piece.c, 0, column), turned, N, rows, count);
    }
  }

  void run(char* const* data) const override {
    // Each task packs the rows anew, which costs about as much as 8 columns.
    const Index per_thread = columns >= 1024 * thread_count() ? 4 : 2;
    const Index wanted = blocks_of(batches.count, thread_count() * per_thread);
    const Index pieces = rounded_up(blocks_of(1024, columns), wanted);
    const Index width = rounded_up(blocks_of(pieces, columns), 2 * kStreams);
    each_piece(data, rows, width, 0.5 * Vectors * smaller(width, columns) * depth + 256,
               (padded_depth / 2 + width + 1) * kLanesOfRows,
               [&](const Piece& piece, float* area) { compute(piece, area); });
  }
};

Kernel* streamed_pairs(const Request& request) {
  require_bfloat16_operands(request);
  Kernel* kernel;
  with_count<4>(blocks_of(N, request.integer("rows")),
                [&](auto vectors) { kernel = new StreamedPairs<vectors>(request); });
  return kernel;
}

}  // namespace

extern const KernelEntry matmul_stream_kernels[] = {{"matmul_streamed_pairs", streamed_pairs}, {}};
#else
extern const KernelEntry matmul_stream_kernels[] = {{}};
#endif

}  // namespace tp::TP_ISA
