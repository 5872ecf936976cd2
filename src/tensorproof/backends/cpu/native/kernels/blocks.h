// Matrices that stay in a checkpoint's own bytes.
//
// Their blocks mix scales and codes at odd offsets, which suits no vector that lies along a row. So
// the kernels work on a band of rows with one in each lane, where every field is a whole vector.
#pragma once

#include "tiles.h"

namespace tp::TP_ISA {

using Byte = std::uint8_t;
constexpr int kBand = kLanes<float>;

enum class Format { Q4K, Q5K, Q6K, Q40, Q50, Q80, Mxfp4, E2m1, E4m3 };

// Dense rows. Only e2m1 and e4m3 read `scales`.
struct BlockRows {
  const Byte *blocks, *scales;
};

// What all the matrices of one format and width have in common.
class BlockProduct {
 public:
  const Format format;
  const Index depth, row_bytes, scale_count, scale_bytes;
  const bool rounds_x;

  explicit BlockProduct(const Request& request);

  BlockRows from_row(BlockRows w, Index row) const {
    return {w.blocks + row * row_bytes, w.scales + row * scale_bytes};
  }
  // out = x @ w.T, for dense rows of x and the first `columns` rows of w.
  void multiply(const float* x, Index rows, BlockRows w, Index columns, float* out,
                Index out_stride) const;
  // Writes `count` weights from `first` on of a band's rows, each as a vector, `stride` apart.
  // `first` is a multiple of 256.
  void expand(float* to, Index stride, BlockRows band, Index first, Index count) const;
};

// One product. Its last rows of w are a copy, if they need rows of zeros to fill a band.
class BlockJob {
 public:
  const BlockProduct& form;
  const Index rows, columns, out_stride;
  float* const out;

  BlockJob(const BlockProduct& form, Index rows, BlockRows w, Index columns, float* out,
           Index out_stride);
  BlockRows band(Index column) const {
    return column + kBand <= columns ? form.from_row(w_, column) : last_;
  }
  // An address to fetch, which may lie past the matrix.
  const void* ahead(Index column, Index byte) const {
    return reinterpret_cast<const void*>(std::uintptr_t(w_.blocks) + column * form.row_bytes +
                                         byte);
  }

 private:
  const Block copy_;
  const BlockRows w_, last_;
};

// The first declines, having written nothing, if floats would be faster than limbs.
bool few_rows_by_levels(const BlockJob& job, const float* x);
void few_rows_by_floats(const BlockJob& job, const float* x);
void packed_by_levels(const BlockJob& job, const float* x);
void packed_by_floats(const BlockJob& job, const float* x);

void float8_few_rows(const BlockJob& job, const float* x);
void float8_expand(const BlockProduct& form, float* to, Index stride, BlockRows band, Index first,
                   Index count);
void float8_row(const BlockProduct& form, float* to, BlockRows row);

constexpr Index kMostFewRows = 8;

}  // namespace tp::TP_ISA
