// The stage that reduces all of a group's elements to one, in the order of `reduce_rows`.
#include "folds.h"
#include "fused.h"

namespace tp::TP_ISA {
namespace {

// operands: the elements, of which a block has a whole number of fold blocks; and the result.
template <class T, class Fold, class Out>
struct TotalStage : Stage {
  using Partial = Total<Fold>;
  static constexpr Index kBlock = kFoldBlock<Fold>;
  const Index length, offset;
  const bool divides;
  const Partial divisor;

  explicit TotalStage(const Request& r)
      : Stage(r),
        length(r.integer("length")),
        offset(r.integer("offset")),
        divides(r.has("divisor")),
        divisor(divides ? Partial(r.real("divisor")) : 1) {
    if (r.integer("block_width") % kBlock != 0) r.refuse();
    if (blocks_of(kBlock, length) * Index(sizeof(Partial)) > r.integer("bytes")) r.refuse();
  }

  void run(const Part& part) const override {
    part.fetch_next(fetch_begin, fetch_end);
    const T* x = as<T>(part.start(operands[0], 0));
    Partial* partial = as<Partial>(part.totals + offset) + part.first / kBlock;
    for (Index at = 0; at < part.width; at += kBlock) {
      *partial++ = fold_row<Fold>(x + at, smaller(kBlock, part.width - at));
    }
  }

  void finish(char* const* places, const char* totals) const override {
    const Partial* partials = reinterpret_cast<const Partial*>(totals + offset);
    const Index count = blocks_of(kBlock, length),
                piece = segment_length(1, length, 16384) / kBlock;
    Partial total{};
    for (Index first = 0; first < count; first += piece) {
      Partial segment = Fold::kIdentity;
      for (Index i = first; i < smaller(first + piece, count); ++i) {
        segment = Fold{}(segment, partials[i]);
      }
      total = first == 0 ? segment : Fold{}(total, segment);
    }
    *as<Out>(places[operands[1].place]) = cast<Out>(divides ? total / divisor : total);
  }
};

}  // namespace

Stage* total_stage(const Request& request) {
  return with_number(request.dtype("dtype"), [&](auto t) -> Stage* {
    using T = decltype(t);
    using Grown = std::conditional_t<kIsFloat<T>, T, std::uint64_t>;
    if constexpr (kIsFloat<T>) {
      if (request.is("op", "max")) return new TotalStage<T, Maximum<T>, T>(request);
      if (request.is("op", "min")) return new TotalStage<T, Minimum<T>, T>(request);
    }
    if (!request.is("op", "sum") && !request.is("op", "mean")) request.refuse();
    return new TotalStage<T, Sum<T>, Grown>(request);
  });
}

}  // namespace tp::TP_ISA
