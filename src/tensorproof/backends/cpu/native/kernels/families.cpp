// Every kernel of this instruction set. The lists are constants: no code that the processor might
// lack runs when the module loads.
#include "../kernel.h"

namespace tp::TP_ISA {

extern const KernelEntry block_kernels[], fused_kernels[];
extern const KernelEntry matmul_stream_kernels[];
extern const KernelEntry attention_kernels[], copy_kernels[], elementwise_kernels[],
    index_kernels[], matmul_kernels[], matmul_pair_kernels[], norm_kernels[], order_kernels[],
    position_kernels[], probe_kernels[], reduce_kernels[], rope_kernels[], sequence_kernels[],
    softmax_kernels[], quantized_kernels[], attention_backward_kernels[], norm_backward_kernels[],
    optimizer_kernels[], matmul_decoding_kernels[], expert_kernels[];
extern const KernelEntry convolution_kernels[], delta_rule_kernels[], delta_rule_backward_kernels[];

extern const KernelEntry* const families[] = {
    attention_kernels,     block_kernels,         convolution_kernels,
    copy_kernels,          delta_rule_kernels,    delta_rule_backward_kernels,
    elementwise_kernels,   expert_kernels,        fused_kernels,
    index_kernels,         matmul_kernels,        matmul_decoding_kernels,
    matmul_pair_kernels,   matmul_stream_kernels, norm_kernels,
    order_kernels,         position_kernels,      probe_kernels,
    reduce_kernels,        rope_kernels,          sequence_kernels,
    softmax_kernels,       quantized_kernels,     attention_backward_kernels,
    norm_backward_kernels, optimizer_kernels,     nullptr};

}  // namespace tp::TP_ISA
