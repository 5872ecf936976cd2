// The gradient of attention. A block of queries meets all its keys at once, so the five products
// are each taken once, nothing is needed from the forward pass, and memory grows with the keys and
// not with their square.
#include "attention.h"

namespace tp::TP_ISA {
namespace {

// data: after the six of attention, its gradient, and the dense gradients of q, k, v and any sinks.
// Keys and values are of type T.
template <class T>
struct AttentionBackward : Attention<T> {
  using Base = Attention<T>;
  using Base::Base, Base::N, Base::kMasked, Base::queries, Base::keys, Base::width,
      Base::value_width, Base::group, Base::kCausalTile;
  using typename Base::A, typename Base::V;
  static constexpr Index kPanel = kTileColumns<A>, kQueries = 64, kKeys = 16 * kTileRows;
  // An odd number of cache lines, so that a column of the strip falls on all the cache's sets.
  static constexpr Index kStride = kQueries + 64 / sizeof(A);
  static constexpr Index kWantedTasks = 12;

  const Strides gradient{this->axes, 4};
  const Index k_stride = rounded_up(width, N), v_stride = rounded_up(value_width, N);
  const Index strip = this->span(kQueries);
  const Index totals_size = keys * (k_stride + v_stride);
  const Index key_heads = this->heads / group, units = this->batches * key_heads;
  const Index blocks = blocks_of(kQueries, queries);
  // Where the heads of k are few, their queries are split into parts that keep totals of their own.
  // That depends on the shape alone, so the result does not depend on the threads.
  const Index parts = smaller(blocks_of(units, kWantedTasks), blocks_of(2, group* blocks));

  struct Area {
    A *k, *v;                        // [keys][stride]
    A *q, *gradient, *of_q;          // [kQueries][stride]
    A *q_panels, *gradient_panels;   // [kQueries / kPanel][width][kPanel]
    A *weights, *d_weights, *peaks;  // [strip][kStride] twice, and [strip / kKeys][kQueries]
    A* slopes;                       // of the cap: [strip][kStride]
    A *mask, *totals;
    Index size;
  };

  Area lay_out(A* memory) const {
    Index size = 0;
    const auto take = [&](Index count) {
      size += rounded_up(count, 16);
      return memory ? memory + size - rounded_up(count, 16) : nullptr;
    };
    return {take(keys * k_stride),
            take(keys * v_stride),
            take(kQueries * k_stride),
            take(kQueries * v_stride),
            take(kQueries * k_stride),
            take(kQueries * width),
            take(kQueries * value_width),
            take(strip * kStride),
            take(strip * kStride),
            take(blocks_of(kKeys, strip) * kQueries),
            take(this->cap != 0 ? strip * kStride : 0),
            take(this->has_mask ? kKeys * kStride : 0),
            take(parts == 1 ? totals_size : 0),
            size};
  }

  // A block of queries of one head. The arrays have a query in each lane.
  struct Queries {
    Index batch, head, first, count, live;
    Index first_key;  // where its strip begins
    V peak[kQueries / N], total[kQueries / N], delta_sum[kQueries / N];
  };

  // How many keys of the block from `key` on are seen by the queries before `end`.
  Index seen_by(const Queries& own, Index end, Index key) const {
    const Index last = own.first + smaller(end, own.count) - 1;
    return larger<Index>(smaller(this->key_limit(own.live, last) - key, kKeys), 0);
  }

  // Turns a column of scores into weights relative to the running peak, which it leaves in `peaks`.
  static TP_INLINE void weigh(Queries& own, Index i, A* scores, const A* d_weights, Index count,
                              A* peaks) {
    const auto score = [&](Index at, auto) TP_LAMBDA { return read<V>(scores + at / N * kStride); };
    const V peak = larger(fold_vectors<Peak<A>>(0, count * N, score), own.peak[i]);
    const V shift = Base::shift_for(peak), decay = exp_of_small(own.peak[i] - shift);
    V total{}, delta_sum{};
    _Pragma("GCC unroll 4") for (Index at = 0; at < count * kStride; at += kStride) {
      const V weight = exp_of_small(read<V>(scores + at) - shift);
      write(scores + at, weight);
      total += weight;
      delta_sum = multiply_add(weight, read<V>(d_weights + at), delta_sum);
    }
    write(peaks, own.peak[i] = peak);
    own.total[i] = multiply_add(own.total[i], decay, total);
    own.delta_sum[i] = multiply_add(own.delta_sum[i], decay, delta_sum);
  }

  // The scores of a block of keys, and the gradients of their weights.
  void score(char* const* data, const Area& area, Queries& own, Index key) const {
    for (Index at = 0; at < own.count; at += kPanel) {
      const Index count = seen_by(own, at + kPanel, key), present = smaller(kPanel, own.count - at);
      if (count == 0) continue;
      const Index lanes = rounded_up(present, N);
      const Index place = (key - own.first_key) * kStride + at;
      A *scores = area.weights + place, *d_weights = area.d_weights + place;
      const Index seen = this->key_limit(own.live, own.first + at) - key;
      this->each_causal_tile(count, seen, [&](Index lane, Index j, Index length) TP_LAMBDA {
        multiply_panel(Matrix<A>{area.k + (key + j) * k_stride, k_stride, 1}, length,
                       area.q_panels + at * width + lane, kPanel, width,
                       scores + j * kStride + lane, kStride, lanes - lane, false);
        this->settle(scores + j * kStride + lane, kStride, length, lanes - lane,
                     this->cap != 0 ? area.slopes + place + j * kStride + lane : nullptr);
        multiply_panel(Matrix<A>{area.v + (key + j) * v_stride, v_stride, 1}, length,
                       area.gradient_panels + at * value_width + lane, kPanel, value_width,
                       d_weights + j * kStride + lane, kStride, lanes - lane, false);
      });
      if (this->has_mask) {
        this->apply_mask(scores, area.mask, kStride, count, present, data[3], own.batch, own.head,
                         own.first + at, key, true);
      }
      for (Index lane = 0; lane < lanes; lane += N) {
        const Index reach = this->reach(lane, count, seen);
        this->apply_causal_mask(scores + lane, kStride, reach, seen + lane);
        weigh(own, (at + lane) / N, scores + lane, d_weights + lane, reach,
              area.peaks + (key - own.first_key) / kKeys * kQueries + at + lane);
      }
    }
  }

  // c += a @ b, where the rows of b and c are whole vectors, `stride` long.
  static void add_product(A* c, Matrix<A> a, Index rows, const A* b, Index stride, Index depth) {
    for (Index column = 0; column < stride; column += kPanel) {
      multiply_panel(a, rows, b + column, stride, depth, c + column, stride,
                     smaller(kPanel, stride - column), true);
    }
  }

  // Completes a block of weights, turns their gradients into the scores', and passes both on.
  void spread(const Area& area, const Queries& own, Index key, A* totals) const {
    const Index place = (key - own.first_key) * kStride;
    A *const weights = area.weights + place, *const d_weights = area.d_weights + place;
    const A scale = this->scale;
    for (Index at = 0; at < own.count; at += N) {
      const Index count = seen_by(own, at - at % kCausalTile + kCausalTile, key), i = at / N;
      if (count == 0) continue;
      // The peak weighs 1, so only a query that saw nothing is raised, and its weights are 0.
      const V total = larger(splat(A(1)), own.total[i]), delta = own.delta_sum[i] / total;
      const V peak = read<V>(area.peaks + (key - own.first_key) / kKeys * kQueries + at);
      const V share = exp_of_small(peak - Base::shift_for(own.peak[i])) / total;
      for (Index j = at; j < count * kStride; j += kStride) {
        const V weight = read<V>(weights + j) * share;
        write(weights + j, weight);
        write(d_weights + j, weight * (read<V>(d_weights + j) - delta) * scale);
      }
      for (Index j = at; this->cap != 0 && j < count * kStride; j += kStride)
        write(d_weights + j, read<V>(d_weights + j) * read<V>(area.slopes + place + j));
    }
    // The keys that a tile is the first to see are seen by all the queries from there on.
    for (Index at = 0, done = 0; at < own.count; at += kCausalTile) {
      const Index count = seen_by(own, at + kCausalTile, key), later = own.count - at;
      if (count == 0) continue;
      add_product(area.of_q + at * k_stride, {d_weights + at, 1, kStride},
                  smaller(kCausalTile, later), area.k + key * k_stride, k_stride, count);
      if (count == done) continue;
      add_product(totals + (key + done) * k_stride, {d_weights + done * kStride + at, kStride, 1},
                  count - done, area.q + at * k_stride, k_stride, later);
      add_product(totals + keys * k_stride + (key + done) * v_stride,
                  {weights + done * kStride + at, kStride, 1}, count - done,
                  area.gradient + at * v_stride, v_stride, later);
      done = count;
    }
  }

  // A sink has no value, so the gradient of its weight is 0.
  double sink_gradient(const Queries& own, A sink) const {
    return -fold_terms<Sum<A>>(own.count, [&](Index at, auto) TP_LAMBDA {
      const V total = larger(splat(A(1)), own.total[at / N]);
      return this->sink_weight(sink, own.peak[at / N]) / total * (own.delta_sum[at / N] / total);
    });
  }

  // Returns the block's share of the gradient of its head's sink.
  double block(char* const* data, const Area& area, Queries own, A* totals) const {
    const A sink = this->sink_of(data, own.head);
    const auto rows_of = [&](const Strides& strides, char* operand) {
      return strides.template of<T>(operand, own.batch, own.head).from(own.first, 0);
    };
    pack(area.q, k_stride, rows_of(this->q, data[0]), own.count, width);
    pack(area.gradient, v_stride, rows_of(gradient, data[6]), own.count, value_width);
    for (Index at = 0; at < own.count; at += kPanel) {
      const Index present = smaller(kPanel, own.count - at);
      A* const panel = area.q_panels + at * width;
      pack(panel, kPanel, Matrix<A>{area.q + at * k_stride, 1, k_stride}, width, present);
      pack(area.gradient_panels + at * value_width, kPanel,
           Matrix<A>{area.gradient + at * v_stride, 1, v_stride}, value_width, present);
      for (Index lane = 0; lane < present; lane += N) {
        own.peak[(at + lane) / N] = splat(sink);
        own.total[(at + lane) / N] = this->sink_weight(sink, splat(sink));
        for (A* feature = panel + lane; feature < panel + width * kPanel; feature += kPanel)
          write(feature, read<V>(feature) * this->scale);
      }
    }
    std::memset(area.of_q, 0, own.count * k_stride * sizeof(A));
    const Index limit = this->key_limit(own.live, own.first + own.count - 1);
    for (Index key = own.first_key; key < limit; key += kKeys) {
      stop_if_asked();
      score(data, area, own, key);
    }
    // Backwards, since the last keys are still in the cache.
    for (Index n = blocks_of(kKeys, limit - own.first_key) - 1; n >= 0; --n) {
      if (n > 0) stop_if_asked();
      spread(area, own, own.first_key + n * kKeys, totals);
    }
    const Index row = (own.batch * this->heads + own.head) * queries + own.first;
    write_rows(as<T>(data[7]) + row * width, area.of_q, own.count, width, k_stride);
    return this->has_sinks ? sink_gradient(own, sink) : 0;
  }

  static void write_rows(T* to, const A* from, Index rows, Index columns, Index stride) {
    if (columns == stride) return cast_run(to, from, rows * columns);
    unpack(Matrix<T>{to, columns, 1}, from, stride, rows, columns);
  }

  void write_totals(char* const* data, Index unit, const A* totals) const {
    write_rows(as<T>(data[8]) + unit * keys * width, totals, keys, width, k_stride);
    write_rows(as<T>(data[9]) + unit * keys * value_width, totals + keys * k_stride, keys,
               value_width, v_stride);
  }

  // `of_sinks` is [heads][batches][blocks].
  void part(char* const* data, const Area& area, Index unit, Index number, A* totals,
            double* of_sinks) const {
    const Index b = unit / key_heads, h = unit % key_heads, live = this->live_keys(data, b);
    const Index dead = this->first_key(live, 0);
    pack(area.k + dead * k_stride, k_stride, this->k.template of<T>(data[1], b, h).from(dead, 0),
         live - dead, width);
    pack(area.v + dead * v_stride, v_stride, this->v.template of<T>(data[2], b, h).from(dead, 0),
         live - dead, value_width);
    std::memset(totals, 0, totals_size * sizeof(A));
    for (Index i = number; i < group * blocks; i += parts) {
      const Index first = i / group * kQueries, count = smaller(kQueries, queries - first);
      const Index head = h * group + i % group;
      const double of_sink =
          block(data, area, {b, head, first, count, live, this->first_key(live, first)}, totals);
      if (this->has_sinks) of_sinks[(head * this->batches + b) * blocks + i / group] = of_sink;
    }
  }

  void run(char* const* data) const override {
    const double cost =
        double(group) * queries * strip * ((width + value_width) / 6.0 + 3) / parts + 2048;
    const Block shared(parts == 1 ? 1 : units * parts * totals_size * sizeof(A));
    A* const of_parts = as<A>(shared.data);
    const Index per_sink = this->batches * blocks;
    const Block sink_shares(this->has_sinks ? this->heads * per_sink * sizeof(double) : 1);
    double* const of_sinks = as<double>(sink_shares.data);
    parallel_ranges(units * parts, cost, [&](Index begin, Index end) {
      const Block memory(lay_out(nullptr).size * sizeof(A));
      const Area area = lay_out(as<A>(memory.data));
      for (Index i = begin; i < end; ++i) {
        part(data, area, i / parts, i % parts,
             parts == 1 ? area.totals : of_parts + i * totals_size, of_sinks);
        if (parts == 1) write_totals(data, i, area.totals);
      }
    });
    for (Index h = 0; this->has_sinks && h < this->heads; ++h)
      as<A>(data[10])[h] = A(fold_row<Sum<double>>(of_sinks + h * per_sink, per_sink));
    if (parts == 1) return;
    parallel_ranges(units, double(parts) * totals_size, [&](Index begin, Index end) {
      for (Index unit = begin; unit < end; ++unit) {
        A* const totals = of_parts + unit * parts * totals_size;
        for (Index other = totals_size; other < parts * totals_size; other += totals_size) {
          for (A* at = totals; at < totals + totals_size; at += N)
            write(at, read<V>(at) + read<V>(at + other));
        }
        write_totals(data, unit, totals);
      }
    });
  }
};

}  // namespace

extern const KernelEntry attention_backward_kernels[] = {
    {"attention_backward", for_floats<AttentionBackward>}, {}};

}  // namespace tp::TP_ISA
