// Rotary position embedding.
#include "../simd/lanes.h"
#include "side_input.h"

namespace tp::TP_ISA {
namespace {

// Each of the first half of the lanes, twice.
struct Doubled {
  static constexpr int from(int lane) { return lane / 2; }
};

// data: input, cosines and sines, all with dense rows, and the dense output.
template <class T>
struct Rope : Kernel {
  using A = Wide<T>;
  using V = Vec<A>;
  static constexpr int N = kLanes<A>;
  const Loop rows;
  const Index width, pairs;
  const bool interleaved;
  const SideInput<A> table;

  explicit Rope(const Request& r)
      : rows(r.loop("rows")),
        width(r.integer("width")),
        pairs(r.integer("pairs")),
        interleaved(r.integer("interleaved")),
        table(r, "table_dtype") {}

  TP_INLINE void rotate_halves(T* out, const T* x, const A* cosines, const A* sines,
                               Index count) const {
    each_vector<A>(count, [&](Index at, auto n) TP_LAMBDA {
      const V a = load(x + at, n), b = load(x + pairs + at, n);
      const V cosine = load(cosines + at, n), sine = load(sines + at, n);
      store(out + at, a * cosine - b * sine, n);
      store(out + pairs + at, a * sine + b * cosine, n);
    });
  }

  TP_INLINE void rotate_neighbours(T* out, const T* x, const A* cosines, const A* sines,
                                   Index count) const {
    const auto is_second = (lane_numbers<Mask<V>>() & 1) != 0;
    each_vector<A>(2 * count, [&](Index at, auto n) TP_LAMBDA {
      const int angles = int(smaller<Index>(N / 2, count - at / 2));
      const V v = load(x + at, n);
      const V cosine = shuffle<Doubled>(load(cosines + at / 2, angles), v);
      const V sine = shuffle<Doubled>(load(sines + at / 2, angles), v);
      store(out + at, v * cosine + shuffle<Neighbours<1>>(v, v) * (is_second ? sine : -sine), n);
    });
  }

  void run(char* const* data) const override {
    parallel_rows<3>(rows, 2.0 * width + 32, [&](const auto& at, Index row) {
      typename SideInput<A>::Buffer cosine_buffer, sine_buffer;
      const T* x = as<T>(data[0]) + at[0];
      T* out = as<T>(data[3]) + row * width;
      for (Index start = 0; start < pairs; start += table.kLongestRun) {
        const Index count = smaller(table.kLongestRun, pairs - start);
        const A* cosines = table.run(cosine_buffer, data[1], at[1] + start, count);
        const A* sines = table.run(sine_buffer, data[2], at[2] + start, count);
        if (interleaved) {
          rotate_neighbours(out + 2 * start, x + 2 * start, cosines, sines, count);
        } else {
          rotate_halves(out + start, x + start, cosines, sines, count);
        }
      }
      if (width > 2 * pairs)
        std::memcpy(out + 2 * pairs, x + 2 * pairs, (width - 2 * pairs) * sizeof(T));
    });
  }
};

}  // namespace

extern const KernelEntry rope_kernels[] = {{"rope", for_floats<Rope>}, {}};

}  // namespace tp::TP_ISA
