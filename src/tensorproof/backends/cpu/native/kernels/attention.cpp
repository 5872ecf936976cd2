// Attention in blocks of keys, with a running peak and total, so no score matrix is ever held.
// The last operand is the dense output.
#include "attention.h"

namespace tp::TP_ISA {
namespace {

// Queries lie across the lanes and keys down the rows. The softmax then never crosses lanes, and
// k and v only ever supply single factors, so neither is transposed.
template <class T>
struct Tiled : Attention<T> {
  using Base = Attention<T>;
  using Base::Base, Base::N, Base::kMasked, Base::queries, Base::width, Base::value_width;
  using typename Base::A, typename Base::V;
  static constexpr Index kPanel = kTileColumns<A>;
  static constexpr Index kQueries = 64, kKeys = 16 * kTileRows;
  static constexpr Index kPanels = kQueries / kPanel;

  const Index widest = rounded_up(larger(width, value_width), N);

  // The state of one panel of queries.
  struct Panel {
    A *queries, *mixed;  // [width][kPanel] and [value_width][kPanel]
    Index first, count;
    V peak[kTileVectors], total[kTileVectors];
  };

  template <class K>
  Matrix<A> widened_block(Matrix<K> block, Index count, Index columns, A* buffer) const {
    if constexpr (std::is_same_v<K, A>) {
      return block;
    } else {
      pack(buffer, widest, block, count, columns);
      return {buffer, widest, 1};
    }
  }

  // Turns scores into weights. The panel's first query sees the first `seen` keys.
  void weigh(Panel& panel, A* scores, Index present, Index seen, bool is_first) const {
    for (int i = 0; i * N < panel.count; ++i) {
      A* column = scores + i * N;
      const Index count = this->reach(i * N, present, seen);
      this->apply_causal_mask(column, kPanel, count, seen + i * N);
      const auto score = [&](Index at, auto)
                             TP_LAMBDA { return read<V>(column + at / N * kPanel); };
      const V peak = larger(fold_vectors<Peak<A>>(0, count * N, score), panel.peak[i]);
      const V shift = Base::shift_for(peak), decay = exp_of_small(panel.peak[i] - shift);
      const V total = fold_vectors<Sum<A>>(0, count * N, [&](Index at, auto n) TP_LAMBDA {
        const V weight = exp_of_small(score(at, n) - shift);
        write(column + at / N * kPanel, weight);
        return weight;
      });
      panel.peak[i] = peak;
      panel.total[i] = multiply_add(panel.total[i], decay, total);
      if (is_first) continue;
      for (A* at = panel.mixed + i * N; at < panel.mixed + value_width * kPanel; at += kPanel) {
        write(at, read<V>(at) * decay);
      }
    }
  }

  void start(Panel& panel, Matrix<T> q, A sink) const {
    pack(panel.queries, kPanel, q.from(panel.first, 0).transposed(), width, panel.count);
    for (int i = 0; i * N < panel.count; ++i) {
      panel.peak[i] = splat(sink);
      panel.total[i] = this->sink_weight(sink, panel.peak[i]);
      for (Index d = 0; d < width; ++d) {
        A* at = panel.queries + d * kPanel + i * N;
        write(at, read<V>(at) * this->scale);
      }
    }
    std::memset(panel.mixed, 0, value_width * kPanel * sizeof(A));
  }

  void finish(const Panel& panel, T* out, A* buffer) const {
    for (int i = 0; i * N < panel.count; ++i) {
      // The peak weighs 1, so only a query that saw nothing is raised, and its answer is 0.
      const V total = larger(splat(A(1)), panel.total[i]);
      for (Index d = 0; d < value_width; ++d) {
        A* at = panel.mixed + d * kPanel + i * N;
        write(at, read<V>(at) / total);
      }
    }
    out += panel.first * value_width;
    const Matrix<A> mixed{panel.mixed, 1, kPanel};
    if constexpr (std::is_same_v<T, A>) {
      if (value_width % N == 0) return pack(out, value_width, mixed, panel.count, value_width);
    }
    pack(buffer, widest, mixed, panel.count, value_width);
    unpack(Matrix<T>{out, value_width, 1}, buffer, widest, panel.count, value_width);
  }

  void attend(char* const* data, Index b, Index h, Index first, A* area) const {
    const auto take = [&](Index count) { return (area += count) - count; };
    A *scores = take(kKeys * kPanel), *mask_buffer = take(kKeys * kPanel);
    A *key_buffer = take(kKeys * widest), *value_buffer = take(kKeys * widest);
    const Index last = smaller(first + kQueries, queries), live = this->live_keys(data, b);
    Panel panels[kPanels];
    Panel* end = panels;
    for (Index i = first; i < last; i += kPanel, ++end) {
      end->queries = take(width * kPanel), end->mixed = take(value_width * kPanel);
      end->first = i, end->count = smaller(kPanel, last - i);
      start(*end, this->q.template of<T>(data[0], b, h), this->sink_of(data, h));
    }
    const Index begin = this->first_key(live, first), limit = this->key_limit(live, last - 1);
    for (Index block = begin; block < limit; block += kKeys) {
      if (block > begin) stop_if_asked();
      const Index present = smaller(kKeys, limit - block);
      Matrix<A> block_keys, block_values;
      this->with_keys(data, b, h / this->group, [&](auto k, auto v) TP_LAMBDA {
        block_keys = widened_block(k.from(block, 0), present, width, key_buffer);
        block_values = widened_block(v.from(block, 0), present, value_width, value_buffer);
      });
      for (Panel* panel = panels; panel < end; ++panel) {
        const Index key = larger(block, this->first_key(live, panel->first));
        const Index count =
            smaller(block + present, this->key_limit(live, panel->first + panel->count - 1)) - key;
        if (count <= 0) continue;
        const Matrix<A> keys = block_keys.from(key - block, 0);
        const Matrix<A> values = block_values.from(key - block, 0);
        const Index lanes = rounded_up(panel->count, N);
        const Index seen = this->key_limit(live, panel->first) - key;
        this->each_causal_tile(count, seen, [&](Index lane, Index j, Index length) TP_LAMBDA {
          multiply_panel(keys.from(j, 0), length, panel->queries + lane, kPanel, width,
                         scores + j * kPanel + lane, kPanel, lanes - lane, false);
          this->settle(scores + j * kPanel + lane, kPanel, length, lanes - lane);
        });
        if (this->has_mask) {
          this->apply_mask(scores, mask_buffer, kPanel, count, panel->count, data[3], b, h,
                           panel->first, key, true);
        }
        weigh(*panel, scores, count, seen, block == begin);
        this->each_causal_tile(count, seen, [&](Index lane, Index j, Index length) TP_LAMBDA {
          multiply_panel(values.from(j, 0).transposed(), value_width, scores + j * kPanel + lane,
                         kPanel, length, panel->mixed + lane, kPanel, lanes - lane, true);
        });
      }
    }
    T* out = as<T>(data[6]) + (b * this->heads + h) * queries * value_width;
    for (Panel* panel = panels; panel < end; ++panel) finish(*panel, out, key_buffer);
  }

  void run(char* const* data) const override {
    const Index blocks = blocks_of(kQueries, queries);
    const Index area_size = 2 * kKeys * (kPanel + widest) + kQueries * (width + value_width);
    const double cost = double(smaller(kQueries, queries)) * this->span(kQueries) *
                            ((width + value_width) / 16.0 + 2) +
                        1024;
    parallel_ranges(this->batches * this->heads * blocks, cost, [&](Index begin, Index end) {
      A* area = as<A>(scratch(area_size * sizeof(A)));
      for (Index i = begin; i < end; ++i) {
        attend(data, i / blocks / this->heads, i / blocks % this->heads, i % blocks * kQueries,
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
