// The choice among the kernels for stored blocks, and selecting their rows.
#include "blocks.h"

#include "../simd/functions.h"

namespace tp::TP_ISA {
namespace {

Format format_of(const Request& r) {
  const char* const names[] = {"q4_k", "q5_k",  "q6_k", "q4_0", "q5_0",
                               "q8_0", "mxfp4", "e2m1", "e4m3"};
  int i = 0;
  while (!r.is("format", names[i])) {
    if (++i > int(Format::E4m3)) r.refuse();
  }
  return Format(i);
}

Index band_bytes(const BlockProduct& form) { return kBand * (form.row_bytes + form.scale_bytes); }

BlockRows band_at(const BlockProduct& form, const char* area) {
  const Byte* const blocks = reinterpret_cast<const Byte*>(area);
  return {blocks, blocks + kBand * form.row_bytes};
}

void copy_rows(const BlockProduct& form, BlockRows to, BlockRows from, Index count) {
  std::memcpy(const_cast<Byte*>(to.blocks), from.blocks, count * form.row_bytes);
  std::memcpy(const_cast<Byte*>(to.scales), from.scales, count * form.scale_bytes);
}

// Each element at the nearest of 255 levels that span its 32, for codes that are no whole numbers.
void round_row(float* to, const float* x, Index depth) {
  for (Index first = 0; first < depth; first += 32) {
    const Index count = smaller<Index>(32, depth - first);
    I32 peaks{};
    each_vector<float>(count, [&](Index at, auto n) TP_LAMBDA {
      peaks = larger(peaks, read<I32>(x + first + at, n) & 0x7fffffff);
    });
    const int peak = fold(peaks, [](I32 a, I32 b) TP_LAMBDA { return larger(a, b); });
    const float step = peak < 0x7f800000 ? bits_as<float>(peak) / 127 : __builtin_nanf("");
    each_vector<float>(count, [&](Index at, auto n) TP_LAMBDA {
      const F32 ratio = read<F32>(x + first + at, n) / (step == 0 ? 1 : step);
      const F32 inside = smaller(larger(ratio, splat(-127.0f)), splat(127.0f));
      write(to + first + at, ((inside + kRounder) - kRounder) * step, n);
    });
  }
}

void multiply_float8(const BlockJob& job, const float* x) {
  const auto multiply = job.rows <= kMostFewRows ? float8_few_rows : packed_by_floats;
  if (!job.form.rounds_x) return multiply(job, x);
  const Index depth = job.form.depth;
  const Block block(job.rows * depth * sizeof(float));
  float* const rounded = as<float>(block.data);
  parallel_ranges(job.rows, 4.0 * depth, [&](Index begin, Index end) {
    for (Index r = begin; r < end; ++r) round_row(rounded + r * depth, x + r * depth, depth);
  });
  multiply(job, rounded);
}

// data: float32 x, blocks, float32 output, scales. All are dense.
struct Product : Kernel {
  const BlockProduct form;
  const Index rows, columns;

  explicit Product(const Request& r)
      : form(r), rows(r.integer("rows")), columns(r.integer("columns")) {}

  void run(char* const* data) const override {
    form.multiply(as<float>(data[0]), rows, {as<Byte>(data[1]), as<Byte>(data[3])}, columns,
                  as<float>(data[2]), columns);
  }
};

// data: checked indices, blocks, float32 output, scales. Rows are dense, and may lie apart.
struct Select : Kernel {
  static constexpr Index kRun = 256;
  const BlockProduct form;
  const Index count, blocks_down, scales_down;

  explicit Select(const Request& r)
      : form(r),
        count(r.integer("count")),
        blocks_down(r.integer("blocks_down")),
        scales_down(r.integer("scales_down")) {}

  BlockRows chosen(char* const* data, Index i) const {
    const Index row = as<Index>(data[0])[i];
    return {as<Byte>(data[1]) + row * blocks_down, as<Byte>(data[3]) + row * scales_down};
  }

  void expand_band(char* const* data, Index top, Index height) const {
    float* const out = as<float>(data[2]) + top * form.depth;
    if (form.format == Format::E4m3) {
      for (Index i = 0; i < height; ++i) {
        float8_row(form, out + i * form.depth, chosen(data, top + i));
      }
      return;
    }
    char* const area = scratch(band_bytes(form));
    const BlockRows band = band_at(form, area);
    if (height < kBand) std::memset(area, 0, band_bytes(form));
    for (Index i = 0; i < height; ++i) {
      copy_rows(form, form.from_row(band, i), chosen(data, top + i), 1);
    }
    alignas(64) float across[kRun * kBand];
    for (Index first = 0; first < form.depth; first += kRun) {
      const Index length = smaller(kRun, form.depth - first);
      form.expand(across, kBand, band, first, length);
      pack(out + first, form.depth, Matrix<float>{across, 1, kBand}, height, length);
    }
  }

  void run(char* const* data) const override {
    parallel_ranges(blocks_of(kBand, count), kBand * (form.depth + 64),
                    [&](Index begin, Index end) {
                      for (Index top = begin * kBand; top < end * kBand; top += kBand) {
                        expand_band(data, top, smaller<Index>(kBand, count - top));
                      }
                    });
  }
};

}  // namespace

BlockProduct::BlockProduct(const Request& r)
    : format(format_of(r)),
      depth(r.integer("depth")),
      row_bytes(r.integer("row_bytes")),
      scale_count(r.integer("scale_count")),
      scale_bytes(scale_count * (format == Format::E4m3 ? sizeof(float) : 1)),
      rounds_x(r.has("activation_bits")) {}

BlockJob::BlockJob(const BlockProduct& form, Index rows, BlockRows w, Index columns, float* out,
                   Index out_stride)
    : form(form),
      rows(rows),
      columns(columns),
      out_stride(out_stride),
      out(out),
      copy_(columns % kBand ? band_bytes(form) : 1),
      w_(w),
      last_(columns % kBand ? band_at(form, copy_.data) : w) {
  if (const Index left = columns % kBand) {
    std::memset(copy_.data, 0, band_bytes(form));
    copy_rows(form, last_, form.from_row(w, columns - left), left);
  }
}

void BlockProduct::multiply(const float* x, Index rows, BlockRows w, Index columns, float* out,
                            Index out_stride) const {
  if (rows == 0 || columns == 0) return;
  const BlockJob job(*this, rows, w, columns, out, out_stride);
  if (format == Format::E4m3) return multiply_float8(job, x);
  if (rows > kMostFewRows) return rounds_x ? packed_by_levels(job, x) : packed_by_floats(job, x);
  if (!few_rows_by_levels(job, x)) few_rows_by_floats(job, x);
}

extern const KernelEntry block_kernels[] = {
    {"block_matmul", plain<Product>}, {"block_select", plain<Select>}, {}};

}  // namespace tp::TP_ISA
