// Compiled with operations/ once for each instruction set, with SELFRIGHT_ISA naming its namespace.
#include "kernels/multiply.h"
#include "kernels/pack.h"
#include "kernels/sampler.h"

namespace selfright::SELFRIGHT_ISA {

extern const Kernels kKernels;
constinit const Kernels kKernels = {pack_panel, multiply, sample};

}  // namespace selfright::SELFRIGHT_ISA
