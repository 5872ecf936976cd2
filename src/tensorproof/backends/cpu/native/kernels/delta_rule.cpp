// The gated delta rule, a token at a time.
#include "delta_rule.h"

namespace tp::TP_ISA {
namespace {

// data: the six operands, then the result and the last state, which may lie where the first does.
template <class A>
struct DeltaForward : DeltaRule<A> {
  using DeltaRule<A>::DeltaRule;

  void run(char* const* data) const override {
    this->each_strip([&](Index head, Index column, Index count) {
      const Index in_state = head * this->width * this->value_width + column;
      const A* first = this->has_state ? as<A>(data[5]) + in_state : nullptr;
      A* out = as<A>(data[6]) + head * this->time * this->value_width + column;
      this->template advance<true>(this->head(data, head), column, count, first,
                                   as<A>(data[7]) + in_state, out);
    });
  }
};

}  // namespace

extern const KernelEntry delta_rule_kernels[] = {{"delta_rule", for_accumulators<DeltaForward>},
                                                 {}};

}  // namespace tp::TP_ISA
