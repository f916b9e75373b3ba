// Compiled once for each instruction set, with SELFRIGHT_ISA naming its namespace.
#include "kernels/attention.h"
#include "kernels/experts.h"
#include "kernels/multiply.h"
#include "kernels/pack.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"
#include "kernels/sampler.h"

namespace selfright::SELFRIGHT_ISA {

extern const Kernels kKernels;
constinit const Kernels kKernels = {
    .pack_panel = pack_panel,
    .embed = embed,
    .multiply = multiply,
    .experts = experts,
    .norm = norm,
    .add = add,
    .gate = gate,
    .rope = rope,
    .attend = attend,
    .causal_conv = causal_conv,
    .gated_delta = gated_delta,
    .sample = sample,
};

}  // namespace selfright::SELFRIGHT_ISA
