// Attention in blocks of keys, with a running peak and total, so no score matrix is ever held.
// The last operand is the dense output.
#include "attention.h"

namespace tp::TP_ISA {
namespace {

// The product of Rows rows of `a` with Vectors vectors of a panel, handed to `finish` in registers.
template <int Rows, int Vectors, class Step, class A, class Finish>
TP_INLINE void panel_tile(Matrix<A> a, const A* panel, Index depth, Finish finish) {
  Vec<A> totals[Rows][Vectors];
  TP_UNROLL for (int i = 0; i < Rows * Vectors; ++i) totals[i / Vectors][i % Vectors] = Vec<A>{};
  const A* column = a.data;
  TP_ROLLED for (const A* end = panel + depth * kTileColumns<A>; panel < end;
                 panel += kTileColumns<A>, column += a.across) {
    Vec<A> row[Vectors];
    TP_UNROLL for (int v = 0; v < Vectors; ++v) row[v] = read<Vec<A>>(panel + v * kLanes<A>);
    TP_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec<A> factor = splat(column[r * a.down]);
      TP_UNROLL for (int v = 0; v < Vectors; ++v) totals[r][v] =
          Step{}(factor, row[v], totals[r][v]);
    }
  }
  TP_UNROLL for (int v = 0; v < Vectors; ++v) finish(v, [&](auto visit) TP_LAMBDA {
    TP_UNROLL for (int r = 0; r < Rows; ++r)
        visit(r * kTileColumns<A> + v * kLanes<A>, totals[r][v]);
  });
}

// Calls `tile(row, height, vectors)` on tiles that cover a panel's rows. Narrow ones are taller, to
// have as many sums under way.
template <class A, class Tile>
TP_INLINE void each_panel_tile(Index rows, Index lanes, Tile tile) {
  with_count<kTileVectors>(lanes / kLanes<A>, [&](auto vectors) TP_NOINLINE {
    constexpr int kTallest = vectors == kTileVectors ? 6 : 8;
    Index row = 0;
    const auto take = [&](auto height) TP_LAMBDA {
      for (; row + height <= rows; row += height) tile(row, height, vectors);
    };
    take(std::integral_constant<int, kTallest>{}), take(std::integral_constant<int, 4>{});
    take(std::integral_constant<int, 2>{}), take(std::integral_constant<int, 1>{});
  });
}

// scores = keys @ queries * factor. `peaks` rise to the greatest of each lane.
template <class Step, class A>
void score_panel(Matrix<A> keys, Index count, const A* queries, Index depth, A factor, A* scores,
                 Index lanes, Vec<A>* peaks, NextKeys& ahead) {
  each_panel_tile<A>(count, lanes, [=, &ahead](Index row, auto height, auto vectors) TP_LAMBDA {
    ahead.step();
    const Matrix<A> rows{keys.at(row, 0), keys.down, 1};
    panel_tile<height, vectors, Step>(rows, queries, depth, [&](int v, auto each) TP_LAMBDA {
      Vec<A> peak = peaks[v];
      each([&](Index at, Vec<A> score) TP_LAMBDA {
        if constexpr (!std::is_same_v<Step, MultiplyAdd>) score *= factor;
        peak = larger(score, peak);
        write(scores + row * kTileColumns<A> + at, Attention<A>::nan_unless_finite(score));
      });
      peaks[v] = peak;
    });
  });
}

// mixed = mixed * decays + values.T @ weights
template <class A>
void mix_panel(Matrix<A> values, Index width, const A* weights, Index count, const Vec<A>* decays,
               A* mixed, Index lanes, NextKeys& ahead) {
  each_panel_tile<A>(width, lanes, [=, &ahead](Index row, auto height, auto vectors) TP_LAMBDA {
    ahead.step();
    const Matrix<A> rows{values.data + row, 1, values.down};
    panel_tile<height, vectors, MultiplyAdd>(rows, weights, count, [&](int v, auto each) TP_LAMBDA {
      const Vec<A> decay = decays[v];
      each([&](Index at, Vec<A> sum) TP_LAMBDA {
        A* place = mixed + row * kTileColumns<A> + at;
        write(place, multiply_add(read<Vec<A>>(place), decay, sum));
      });
    });
  });
}

#if defined(__AVX512F__)
// A word holds two bfloat16s. Their products are exact, and are added in float32.
struct PairedProducts {
  TP_INLINE F32 operator()(F32 a, F32 b, F32 total) const {
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return total;
  }
};

// That instruction would take one for zero, though its product with a large number may count.
bool has_subnormal(Matrix<BFloat16> block, Index rows, Index width) {
  using Halves = Vec<std::uint16_t>;
  Halves least = ~Halves{};
  for (Index row = 0; row < rows; ++row) {
    each_vector<std::uint16_t>(width, [&](Index at, auto n) TP_LAMBDA {
      // Less one, so that zero wraps round to the top.
      least = smaller(least, (read<Halves>(block.at(row, at), n) & 0x7fff) - 1);
    });
  }
  return any((I32)(least < 0x7f) != 0);
}
#else
using PairedProducts = MultiplyAdd;
bool has_subnormal(Matrix<BFloat16>, Index, Index) { return true; }
#endif

// Queries lie across the lanes and keys down the rows. The softmax then never crosses lanes, and
// k and v only ever supply single factors, so neither is transposed.
template <class T>
struct Tiled : Attention<T> {
  using Base = Attention<T>;
  using Base::N, Base::kMasked, Base::queries, Base::width, Base::value_width;
  using typename Base::A, typename Base::V;
  static constexpr Index kPanel = kTileColumns<A>;
  static constexpr Index kFewestQueries = 64, kMostQueries = 256, kKeys = 96;

  const Index widest = rounded_up(larger(width, value_width), N);
  const bool in_pairs;  // The rows of q and k are then dense, and whole words apart.
  // The queries of a task share each block of keys that it fetches and widens.
  const Index together =
      this->batches * this->heads * (queries / kMostQueries) >= 32 && widest <= 256
          ? kMostQueries
          : kFewestQueries;

  explicit Tiled(const Request& r) : Base(r), in_pairs(r.integer("in_pairs")) {}

  // The state of one panel of queries.
  struct Panel {
    A *queries, *mixed;  // [width][kPanel] and [value_width][kPanel]
    Index first, count;
    V peak[kTileVectors], total[kTileVectors];
  };

  static Matrix<A> as_words(Matrix<T> pairs) {
    return {reinterpret_cast<A*>(pairs.data), pairs.down / 2, 1};
  }

  // With dense rows.
  template <class K>
  Matrix<A> widened_block(Matrix<K> block, Index count, Index columns, A* buffer) const {
    if constexpr (std::is_same_v<K, A>) {
      if (block.across == 1) return block;
    }
    pack(buffer, widest, block, count, columns);
    return {buffer, widest, 1};
  }

  // Turns scores into weights, and gives the decays of the earlier ones. The panel's first query
  // sees the first `seen` keys. `peaks` stand unless a score has changed since.
  void weigh(Panel& panel, A* scores, Index present, Index seen, const V* peaks, V* decays) const {
    for (int i = 0; i * N < panel.count; ++i) {
      A* column = scores + i * N;
      const Index count = this->reach(i * N, present, seen), own = seen + i * N;
      const bool hides = (this->causal && own < count) || own - this->window + N > 1;
      V peak = peaks[i];
      if (hides || this->has_mask || this->cap != 0) {
        this->apply_causal_mask(column, kPanel, count, own);
        peak = fold_vectors<Peak<A>>(0, count * N, [&](Index at, auto) TP_LAMBDA {
          return read<V>(column + at / N * kPanel);
        });
      }
      peak = larger(peak, panel.peak[i]);
      const V shift = Base::shift_for(peak);
      decays[i] = exp_of_small(panel.peak[i] - shift);
      const V total = fold_vectors<Sum<A>>(0, count * N, [&](Index at, auto) TP_LAMBDA {
        A* place = column + std::size_t(at) * kTileVectors;
        const V weight = exp_of_small(read<V>(place) - shift);
        write(place, weight);
        return weight;
      });
      panel.peak[i] = peak;
      panel.total[i] = multiply_add(panel.total[i], decays[i], total);
    }
  }

  void start(Panel& panel, Matrix<T> q, A sink, bool is_paired) const {
    q = q.from(panel.first, 0);
    if (is_paired) {
      pack(panel.queries, kPanel, as_words(q).transposed(), width / 2, panel.count);
    } else {
      pack(panel.queries, kPanel, q.transposed(), width, panel.count);
    }
    const V scale = splat(this->scale);
    for (int i = 0; i * N < panel.count; ++i) {
      panel.peak[i] = splat(sink);
      panel.total[i] = this->sink_weight(sink, panel.peak[i]);
      A* at = panel.queries + i * N;
      for (const A* end = at + (is_paired ? 0 : width * kPanel); at < end; at += kPanel)
        write(at, read<V>(at) * scale);
    }
    std::memset(panel.mixed, 0, value_width * kPanel * sizeof(A));
  }

  void finish(const Panel& panel, T* out, A* buffer) const {
    for (int i = 0; i * N < panel.count; ++i) {
      // The peak weighs 1, so only a query that saw nothing is raised, and its answer is 0.
      const V share = 1 / larger(splat(A(1)), panel.total[i]);
      A* at = panel.mixed + i * N;
      for (const A* end = at + value_width * kPanel; at < end; at += kPanel)
        write(at, read<V>(at) * share);
    }
    out += panel.first * value_width;
    const Matrix<A> mixed{panel.mixed, 1, kPanel};
    if constexpr (std::is_same_v<T, A>) {
      if (value_width % N == 0) return pack(out, value_width, mixed, panel.count, value_width);
    }
    pack(buffer, widest, mixed, panel.count, value_width);
    unpack(Matrix<T>{out, value_width, 1}, buffer, widest, panel.count, value_width);
  }

  // Whether the scores of these queries and keys can be taken by pairs.
  bool can_pair(char* const* data, Index b, Index h, Index first, Index last, Index begin,
                Index limit) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const auto q = this->q.template of<T>(data[0], b, h);
      const auto k = this->k.template of<T>(data[1], b, h / this->group);
      return in_pairs && !has_subnormal(q.from(first, 0), last - first, width) &&
             !has_subnormal(k.from(begin, 0), limit - begin, width);
    }
    return false;
  }

  void attend(char* const* data, Index b, Index h, Index first, A* area) const {
    const auto take = [&](Index count) { return (area += count) - count; };
    A *scores = take(kKeys * kPanel), *mask_buffer = take(kKeys * kPanel);
    A *key_buffer = take(kKeys * widest), *value_buffer = take(kKeys * widest);
    const Index last = smaller(first + together, queries), live = this->live_keys(data, b);
    const Index begin = this->first_key(live, first), limit = this->key_limit(live, last - 1);
    const bool is_paired = can_pair(data, b, h, first, last, begin, limit);
    Panel panels[kMostQueries / kPanel];
    Panel* end = panels;
    for (Index i = first; i < last; i += kPanel, ++end) {
      end->queries = take(width * kPanel), end->mixed = take(value_width * kPanel);
      end->first = i, end->count = smaller(kPanel, last - i);
      start(*end, this->q.template of<T>(data[0], b, h), this->sink_of(data, h), is_paired);
    }
    V ones[kTileVectors];
    for (V& one : ones) one = splat(A(1));
    for (Index block = begin; block < limit; block += kKeys) {
      if (block > begin) stop_if_asked();
      const Index present = smaller(kKeys, limit - block);
      Matrix<A> block_keys, block_values;
      this->with_keys(data, b, h / this->group, [&](auto k, auto v) TP_LAMBDA {
        if constexpr (std::is_same_v<T, BFloat16>) block_keys = as_words(k.from(block, 0));
        if (!is_paired) block_keys = widened_block(k.from(block, 0), present, width, key_buffer);
        block_values = widened_block(v.from(block, 0), present, value_width, value_buffer);
      });
      NextKeys ahead = this->lookahead(data, b, h / this->group, block + present,
                                       smaller(kKeys, limit - block - present),
                                       (end - panels) * (kKeys + value_width) / 8);
      for (Panel* panel = panels; panel < end; ++panel) {
        const Index key = larger(block, this->first_key(live, panel->first));
        const Index count =
            smaller(block + present, this->key_limit(live, panel->first + panel->count - 1)) - key;
        if (count <= 0) continue;
        const Matrix<A> keys = block_keys.from(key - block, 0);
        const Matrix<A> values = block_values.from(key - block, 0);
        const Index lanes = rounded_up(panel->count, N);
        const Index seen = this->key_limit(live, panel->first) - key;
        V peaks[kTileVectors], decays[kTileVectors];
        for (V& peak : peaks) peak = splat(kMasked);
        this->each_causal_tile(count, seen, [&](Index lane, Index j, Index length) TP_LAMBDA {
          A* tile = scores + j * kPanel + lane;
          auto score = score_panel<MultiplyAdd, A>;
          if constexpr (std::is_same_v<T, BFloat16>) {
            if (is_paired) score = score_panel<PairedProducts, A>;
          }
          score(keys.from(j, 0), length, panel->queries + lane, is_paired ? width / 2 : width,
                this->scale, tile, lanes - lane, peaks + lane / N, ahead);
          if (this->cap != 0) this->apply_cap(tile, kPanel, length, lanes - lane, nullptr);
        });
        if (this->has_mask) {
          this->apply_mask(scores, mask_buffer, kPanel, count, panel->count, data[3], b, h,
                           panel->first, key, true);
        }
        weigh(*panel, scores, count, seen, peaks, decays);
        this->each_causal_tile(count, seen, [&](Index lane, Index j, Index length) TP_LAMBDA {
          mix_panel(values.from(j, 0), value_width, scores + j * kPanel + lane, length,
                    j == 0 ? decays + lane / N : ones, panel->mixed + lane, lanes - lane, ahead);
        });
      }
    }
    T* out = as<T>(data[6]) + (b * this->heads + h) * queries * value_width;
    for (Panel* panel = panels; panel < end; ++panel) finish(*panel, out, key_buffer);
  }

  void run(char* const* data) const override {
    const Index blocks = blocks_of(together, queries);
    const Index area_size = 2 * kKeys * (kPanel + widest) + together * (width + value_width);
    const double cost = double(smaller(together, queries)) * this->span(together) *
                            ((width + value_width) / 16.0 + 2) +
                        1024;
    parallel_ranges(this->batches * this->heads * blocks, cost, [&](Index begin, Index end) {
      A* area = as<A>(scratch(area_size * sizeof(A)));
      for (Index i = begin; i < end; ++i) {
        attend(data, i / blocks / this->heads, i / blocks % this->heads, i % blocks * together,
               area);
      }
    });
  }
};

}  // namespace

extern const KernelEntry attention_kernels[] = {{"attention_tiled", for_floats<Tiled>},
                                                {"attention_few_queries", attention_of_few_queries},
                                                {}};

}  // namespace tp::TP_ISA
