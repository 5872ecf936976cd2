// Tens of rows by weights whose columns are dense, as in a step of a batch or a short prompt.
//
// The rows lie across the lanes. So the weights need no packing: each is broadcast, and memory is
// read once, at an even pace, behind the arithmetic.
#include "matmul.h"
#include "pairs.h"

namespace tp::TP_ISA {

#if defined(__AVX512F__)
namespace {

constexpr int N = kLanes<float>;
// The words that are summed before they join their totals.
constexpr Index kRunWords = 64 * N;

// What a word is: one float, or two bfloat16s.
struct Singles {
  static constexpr Index kTerms = 1;
  using Step = MultiplyAdd;
};
struct Pairs {
  static constexpr Index kTerms = 2;
  using Step = DotOfPairs;
};

template <int First>
struct EverySecond {
  static constexpr int from(int lane) { return 2 * lane + First; }
};

// Each row has `Span` lanes, for as many neighbouring words. Two let a broadcast serve twice as
// many multiply-adds, without which the loads would limit the fewest rows.
template <class Words, int Vectors, int Span>
struct RowsInLanes : Matmul<float> {
  static constexpr bool kInPairs = Words::kTerms == 2;
  static constexpr int kRowVectors = (Vectors + Span - 1) / Span, kLanesOfRows = kRowVectors * N;
  static constexpr int kStreams = Vectors < 4 ? 8 : 24 / Vectors;
  static constexpr Index kStep = N * Words::kTerms, kRun = kRunWords * Words::kTerms;
  const Index padded_words = blocks_of(kStep, depth) * N;
  const DType stored;

  explicit RowsInLanes(const Request& r) : Matmul(r), stored(r.dtype("b_dtype")) {
    if (kInPairs) require_bfloat16_operands(r);
    if (stored == DType::F64) throw_unhandled(stored);
  }

  // Copies the next vector of words of each stream, to where it is widened and aligned.
  template <class Count>
  TP_INLINE void stage(float* to, char* const* runs, Index k, Count n,
                       CheckedLoader& loader) const {
    const auto copy = [&](auto t) TP_LAMBDA {
      TP_UNROLL for (int s = 0; s < kStreams; ++s) {
        const auto* const from = as<decltype(t)>(runs[s]) + k;
        fetch_ahead(from);
        if constexpr (kInPairs) {
          write(to + s * N, loader.load(from, n));
        } else {
          write(to + s * N, load(from, n));
        }
        keep_order();
      }
    };
    if constexpr (!kInPairs) {
      if (stored == DType::F32) return copy(float{});
      if (stored == DType::F16) return copy(Half{});
    }
    copy(BFloat16{});
  }

  // Adds the terms from `first` to `last` of each column to its results.
  TP_NOINLINE void add_run(const float* x, char* const* columns, Index first, Index last,
                           float* const* results, Least& least) const {
    char* runs[kStreams];
    TP_UNROLL for (int s = 0; s < kStreams; ++s) runs[s] = columns[s];
    Tile<kStreams, Vectors, float> tile;
    CheckedLoader loader(least);
    // One is filled while the other is used, so that no load waits for a store.
    alignas(64) float staged[2][kStreams * N];
    x += first / Words::kTerms * kLanesOfRows;
    int turn = 0;
    TP_ROLLED for (Index k = first; k < last + kStep; k += kStep, turn ^= 1) {
      if (k + kStep <= last) {
        stage(staged[turn], runs, k, Full{}, loader);
      } else if (k < last) {
        stage(staged[turn], runs, k, int(last - k), loader);
      }
      if (k == first) continue;
      const float* const words = staged[turn ^ 1];
      TP_UNROLL for (int word = 0; word < N; word += Span) {
        F32 rows[Vectors];
        TP_UNROLL for (int v = 0; v < Vectors; ++v) rows[v] =
            read<F32>(x + word * kLanesOfRows + v * N);
        TP_UNROLL for (int s = 0; s < kStreams; ++s) {
          using Bits = std::conditional_t<Span == 1, float, std::uint64_t>;
          const F32 weights = (F32)splat(read<Bits>(words + s * N + word));
          TP_UNROLL for (int v = 0; v < Vectors; ++v) tile.totals[s][v] =
              typename Words::Step{}(rows[v], weights, tile.totals[s][v]);
          keep_order();
        }
      }
      x += N * kLanesOfRows;
    }
    TP_UNROLL for (int s = 0; s < kStreams; ++s) {
      TP_UNROLL for (int v = 0; v < kRowVectors; ++v) {
        F32 total = tile.totals[s][v * Span];
        if constexpr (Span == 2) {
          const F32 next = tile.totals[s][smaller(2 * v + 1, Vectors - 1)];
          total = shuffle<EverySecond<0>>(total, next) + shuffle<EverySecond<1>>(total, next);
        }
        write(results[s] + v * N, first > 0 ? total + read<F32>(results[s] + v * N) : total);
      }
    }
  }

  // Each column is judged alone, so its bits do not depend on which others share its task.
  TP_NOINLINE void widen_the_smallest(const Piece& piece, const Least& least_of_a,
                                      float* results) const {
    const Index stride = padded_words * Words::kTerms + N;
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

  // Interleaves each two words of the rows.
  void join_neighbours(float* x) const {
    for (Index word = 0; word < padded_words; word += 2, x += 2 * kLanesOfRows) {
      F32 both[2 * kRowVectors];
      TP_UNROLL for (int v = 0; v < 2 * kRowVectors; ++v) both[v] = read<F32>(x + v * N);
      TP_UNROLL for (int v = 0; v < kRowVectors; ++v) {
        const F32 first = both[v], second = both[kRowVectors + v];
        write(x + 2 * v * N, shuffle<Interleave<N, N, false>>(first, second));
        write(x + (2 * v + 1) * N, shuffle<Interleave<N, N, true>>(first, second));
      }
    }
  }

  void compute(const Piece& piece, float* x) const {
    // A row for each column, and one that takes what is computed for no column.
    float* const results = x + padded_words * kLanesOfRows;
    Least least_of_a, least_of_b;
    std::memset(results - N * kLanesOfRows, 0, N * kLanesOfRows * sizeof(float));
    if constexpr (kInPairs) {
      pack_columns(x, kLanesOfRows, as<BFloat16>(piece.a), a.down, depth, rows, least_of_a);
    } else {
      a.packer(x, kLanesOfRows, piece.a, a.across, a.down, depth, rows);
    }
    if constexpr (Span == 2) join_neighbours(x);
    // Memory is fastest for several streams far apart.
    const Index part = blocks_of(kStreams, piece.columns);
    for (Index i = 0; i < part; ++i) {
      char* weights[kStreams];
      float* places[kStreams];
      for (int s = 0; s < kStreams; ++s) {
        weights[s] = b.at(piece.b, 0, smaller(s * part + i, piece.columns - 1));
        places[s] = results + smaller(s * part + i, piece.columns) * kLanesOfRows;
      }
      for (Index k = 0; k < depth; k += kRun)
        add_run(x, weights, k, smaller(k + kRun, depth), places, least_of_b);
    }
    if (kInPairs && least_of_a.may_underflow_with(least_of_b))
      widen_the_smallest(piece, least_of_a, results);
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
    each_piece(data, rows, width, 0.5 * kRowVectors * smaller(width, columns) * depth + 256,
               (padded_words + width + 1) * kLanesOfRows,
               [&](const Piece& piece, float* area) { compute(piece, area); });
  }
};

template <class Words>
Kernel* streamed(const Request& request) {
  const Index rows = request.integer("rows");
  if (rows <= N) return new RowsInLanes<Words, 2, 2>(request);
  if (rows <= 3 * N / 2) return new RowsInLanes<Words, 3, 2>(request);
  if (rows <= 2 * N) return new RowsInLanes<Words, 2, 1>(request);
  if (rows <= 5 * N / 2) return new RowsInLanes<Words, 5, 2>(request);
  if (rows <= 3 * N) return new RowsInLanes<Words, 3, 1>(request);
  if (rows <= 4 * N) return new RowsInLanes<Words, 4, 1>(request);
  throw_unplanned();
}

}  // namespace

extern const KernelEntry matmul_stream_kernels[] = {
    {"matmul_streamed", streamed<Singles>}, {"matmul_streamed_pairs", streamed<Pairs>}, {}};
#else
extern const KernelEntry matmul_stream_kernels[] = {{}};
#endif

}  // namespace tp::TP_ISA
