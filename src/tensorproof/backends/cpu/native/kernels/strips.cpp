#include "strips.h"

namespace tp::TP_ISA {

template <class A>
void multiply_strip(Strip<A>& strip) {
  multiply_strip_by<MultiplyAdd>(strip);
}

template void multiply_strip(Strip<float>&);
template void multiply_strip(Strip<double>&);
template void multiply_strip(Strip<std::uint64_t>&);

}  // namespace tp::TP_ISA
