#include "../kernel.h"

namespace tp::TP_ISA {

extern const KernelEntry quantized_kernels[] = {{nullptr, nullptr}};

}  // namespace tp::TP_ISA
