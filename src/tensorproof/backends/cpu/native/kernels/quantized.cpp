// Reading the scales of a quantized matrix, and expanding its rows.
#include "quantized.h"

namespace tp::TP_ISA {
namespace {

template <class T>
void widen_scales(float* to, const char* from, Index count) {
  constexpr Index kAheadBytes = 1024;
  for (Index at = 0; at < count * Index(sizeof(T)); at += 64) prefetch(from + at, kAheadBytes);
  cast_run(to, reinterpret_cast<const T*>(from), count);
}

template <class T>
void transpose_scales(float* to, char* from, Index groups, Index count, Index rows) {
  constexpr Index kPanel = kTileColumns<float>;
  if (rows < kPanel) std::memset(to, 0, count * kPanel * sizeof(float));
  pack(to, kPanel, Matrix<T>{as<T>(from), 1, groups}, count, rows);
}

// data: checked indices, codes, float32 output, scales, biases. Rows are dense, and may lie apart.
struct Select : Kernel {
  const Quantized w;
  const Index count, codes_down, scales_down, biases_down;

  explicit Select(const Request& r)
      : w(r),
        count(r.integer("count")),
        codes_down(r.integer("codes_down")),
        scales_down(r.integer("scales_down")),
        biases_down(r.integer("biases_down")) {}

  static void split_nibbles(std::uint8_t* __restrict to, const std::uint8_t* __restrict from,
                            Index bytes) {
    for (Index i = 0; i < bytes; ++i) to[2 * i] = from[i] & 15, to[2 * i + 1] = from[i] >> 4;
  }

  void expand(float* to, const std::uint8_t* codes, const float* scales,
              const float* biases) const {
    const float zero_point = w.zero_point();
    for (Index g = 0; g < w.groups; ++g) {
      // Adding -0 changes nothing, not even the sign of a zero.
      const float scale = scales[g], bias = w.has_biases ? biases[g] : -0.0f;
      for (Index at = g * w.group, end = at + w.group; at < end; at += kLanes<float>) {
        write(to + at, (load_as<float>(codes + at) - zero_point) * scale + bias);
      }
    }
  }

  void run(char* const* data) const override {
    parallel_ranges(count, w.depth + 64, [&](Index begin, Index end) {
      float* const scales = as<float>(scratch(2 * w.groups * sizeof(float) + w.depth));
      float* const biases = scales + w.groups;
      auto* const nibbles = reinterpret_cast<std::uint8_t*>(biases + w.groups);
      for (Index i = begin; i < end; ++i) {
        const Index row = as<Index>(data[0])[i];
        const auto* codes = as<std::uint8_t>(data[kCodes]) + row * codes_down * Index(sizeof(Word));
        w.widen(scales, data[kScales] + row * scales_down * w.scale_size, w.groups);
        if (w.has_biases)
          w.widen(biases, data[kBiases] + row * biases_down * w.scale_size, w.groups);
        if (w.bits == 4) split_nibbles(nibbles, codes, w.depth / 2);
        expand(as<float>(data[kOut]) + i * w.depth, w.bits == 4 ? nibbles : codes, scales, biases);
      }
    });
  }
};

}  // namespace

Quantized::Quantized(const Request& r)
    : bits(int(r.integer("bits"))),
      depth(r.integer("depth")),
      group(r.integer("group")),
      words(depth * bits / 32),
      groups(depth / group),
      group_shift(__builtin_ctzll(group * bits / 32)),
      has_biases(r.integer("has_biases")),
      scale_size(size_of(r.dtype("scale_dtype"))) {
  if (bits != 4 && bits != 8) r.refuse();
  with_float(r.dtype("scale_dtype"), [&](auto t) {
    using T = decltype(t);
    if constexpr (std::is_same_v<T, double>) {
      r.refuse();
    } else {
      widen = widen_scales<T>, pack_scales = transpose_scales<T>;
    }
  });
}

extern const KernelEntry quantized_kernels[] = {{"quantized_select", plain<Select>},
                                                {"quantized_few_rows", quantized_few_rows},
                                                {"quantized_few_rows_int8", quantized_few_rows},
                                                {"quantized_packed", quantized_packed},
                                                {"quantized_packed_int8", quantized_packed_int8},
                                                {}};

}  // namespace tp::TP_ISA
