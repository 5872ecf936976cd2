// One driver for every elementwise op and layout. An operand that is not dense along a run is
// gathered into a buffer that stays in the first cache, so each op exists only in its dense form.
#include "spans.h"

namespace tp::TP_ISA {
namespace {

constexpr int kInputs = 3;
constexpr Index kChunk = 1024;
// Shorter rows are gathered several to a chunk.
constexpr Index kLongRow = 128;
// So are rows up to here that end inside a cache line, where only broadcasts need gathering.
constexpr Index kLongRaggedRow = 512;

template <class T>
void where_span(char* out, char* const* in, Index count, unsigned) {
  T* __restrict results = as<T>(out);
  const std::uint8_t* condition = as<std::uint8_t>(in[0]);
  const T *a = as<T>(in[1]), *b = as<T>(in[2]);
  for (Index i = 0; i < count; ++i) {
    const T chosen = a[i], other = b[i];
    results[i] = condition[i] ? chosen : other;
  }
}

// Lays `count` short rows of one operand side by side. It may write a vector past their end.
template <class T>
void gather_rows(char* buffer, char* data, const Loop& rows, int operand, Index first, Index count,
                 Index width, Index step) {
  T* to = as<T>(buffer);
  Cursor<1> at(rows, first, operand);
  for (Index row = 0; row < count; ++row, at.advance(), to += width) {
    const T* from = as<T>(data) + at[0];
    if (step == 0) {
      const Vec<T> same = splat(*from);
      for (Index i = 0; i < width; i += kLanes<T>) write(to + i, same);
    } else {
      copy_run(to, from, step, width);
    }
  }
}

using Gather = void (*)(char* to, char* from, Index step, Index count);
using GatherRows = decltype(&gather_rows<char>);

struct Input {
  Index size, step;
  bool is_dense;    // over all rows
  bool is_one_row;  // repeated for them all
  Gather gather;
  GatherRows gather_rows;
};

// data: the inputs, then the dense output.
struct Elementwise : Kernel {
  const Span span;
  const Loop rows;
  const int arity;
  const Index out_size;
  const double cost;
  Index width;
  Input inputs[kInputs];
  bool gathers = false, joins_rows;
  unsigned repeats = 0;

  explicit Elementwise(const Request& r)
      : span(find_span(r)),
        rows(r.loop("rows")),
        arity(int(r.integer("arity"))),
        out_size(size_of(r.dtype("out_dtype"))),
        cost(r.real("cost")) {
    const Loop row = r.loop("row");
    width = row.count;
    joins_rows = rows.count > 1 && width < kLongRaggedRow && width * out_size % 64 != 0;
    for (int k = 0; k < arity; ++k) {
      Input& input = inputs[k];
      input.size = k == 0 && r.is("op", "where") ? 1 : size_of(r.dtype("dtype"));
      input.step = row.stride[0][k];
      input.is_dense = input.step == 1;
      input.is_one_row = true;
      for (Index axis = rows.rank - 1, inside = width; axis >= 0; inside *= rows.length[axis--]) {
        input.is_dense &= rows.stride[axis][k] == inside;
        input.is_one_row &= rows.stride[axis][k] == 0;
      }
      joins_rows &= input.is_dense || input.is_one_row || input.step == 0;
      input.gather = with_size(input.size, [](auto t) -> Gather {
        return [](char* to, char* from, Index step, Index count) {
          copy_run(as<decltype(t)>(to), as<decltype(t)>(from), step, count);
        };
      });
      input.gather_rows =
          with_size(input.size, [](auto t) -> GatherRows { return gather_rows<decltype(t)>; });
      const bool is_float_op = r.dtype("dtype") >= DType::F16 && arity > 1 && !r.is("op", "where");
      if (input.step == 0 && is_float_op) {
        repeats |= 1u << k;
      } else {
        gathers |= input.step != 1;
      }
    }
    joins_rows |= width < kLongRow;
  }

  void long_row(char* const* data, const Cursor<kInputs>& at, Index row, Index column,
                Index count) const {
    alignas(64) char buffers[kInputs][kChunk * 8];
    char* in[kInputs] = {};
    for (Index done = 0; done < count;) {
      const Index n = gathers ? smaller(kChunk, count - done) : count;
      for (int k = 0; k < arity; ++k) {
        const Input& input = inputs[k];
        char* source = data[k] + (at[k] + (column + done) * input.step) * input.size;
        in[k] = input.step == 1 ? source : buffers[k];
        const bool still_there = input.step == 0 && done > 0;
        const Index needed = repeats >> k & 1 ? kVectorBytes / input.size : n;
        if (input.step != 1 && !still_there) input.gather(buffers[k], source, input.step, needed);
      }
      span(data[arity] + (row * width + column + done) * out_size, in, n, repeats);
      done += n;
    }
  }

  // The range counts elements, so that every store is aligned wherever the rows end.
  void short_rows(char* const* data, Index begin, Index end) const {
    alignas(64) char buffers[kInputs][(kChunk + 2 * kLongRaggedRow) * 8 + kVectorBytes];
    char* in[kInputs] = {};
    for (Index at = begin; at < end; at += kChunk) {
      const Index count = smaller(kChunk, end - at), row = at / width, column = at % width;
      for (int k = 0; k < arity; ++k) {
        const Input& input = inputs[k];
        in[k] = input.is_dense ? data[k] + at * input.size : buffers[k] + column * input.size;
        const bool still_there = input.is_one_row && at > begin;
        if (input.is_dense || still_there) continue;
        const Index touched = blocks_of(width, (input.is_one_row ? width - 1 : column) + count);
        input.gather_rows(buffers[k], data[k], rows, k, row, touched, width, input.step);
      }
      span(data[arity] + at * out_size, in, count, 0);
    }
  }

  void run(char* const* data) const override {
    if (rows.count == 1 && !gathers && !repeats && width * cost < 2 * kTaskCost) {
      span(data[arity], data, width, 0);
    } else if (!joins_rows) {
      parallel_pieces<kInputs>(rows, width, cost,
                               [&](const auto& at, Index row, Index column, Index count) {
                                 long_row(data, at, row, column, count);
                               });
    } else {
      constexpr Index kGrain = 64;
      const Index total = rows.count * width;
      parallel_ranges(blocks_of(kGrain, total), kGrain * (cost + 16.0 / width),
                      [&](Index begin, Index end) {
                        short_rows(data, begin * kGrain, smaller(end * kGrain, total));
                      });
    }
  }
};

}  // namespace

Span find_span(const Request& request) {
  const DType dtype = request.dtype("dtype");
  if (request.is("op", "cast")) return cast_span(request);
  if (request.is("op", "where")) {
    return with_size(size_of(dtype), [](auto t) -> Span { return where_span<decltype(t)>; });
  }
  const Span span = dtype >= DType::F16 ? float_span(request) : integer_span(request);
  if (span == nullptr) request.refuse();
  return span;
}

extern const KernelEntry elementwise_kernels[] = {{"elementwise", plain<Elementwise>}, {}};

}  // namespace tp::TP_ISA
