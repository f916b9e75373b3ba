// Chooses among the builds of the kernels. CMakeLists.txt defines SELFRIGHT_HAS_<name> for each.
#include <algorithm>

#include "check.h"
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace selfright {

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avxvnni { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512vnni { extern const Kernels kKernels; }
namespace avx512bf16 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
// clang-format on

namespace {

struct Build {
  std::string name;
  const Kernels* kernels;
};

struct Features {
  bool avx2 = false;
  bool avx_vnni = false;
  bool avx512 = false;
  bool avx512_vnni = false;
  bool avx512_bf16 = false;
  bool fast_bf16 = false;
  bool neon_dot = false;
};

Features detect() {
  Features cpu;
#if defined(SELFRIGHT_EMULATE)
  cpu = {true, true, true, true, true, false, true};
#elif defined(__x86_64__)
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  cpu.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  cpu.avx_vnni = cpu.avx2 && (eax >> 4 & 1);
  cpu.avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  cpu.avx512_vnni = cpu.avx512 && __builtin_cpu_supports("avx512vnni");
  cpu.avx512_bf16 = cpu.avx512_vnni && (eax >> 5 & 1);
  // Intel's bfloat16 dot product is no faster than two FMAs, so rounding would buy nothing there.
  cpu.fast_bf16 = __builtin_cpu_is("amd");
#elif defined(__aarch64__) && defined(__linux__)
  cpu.neon_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  cpu.neon_dot = true;
#endif
  return cpu;
}

std::vector<Build> runnable_builds() {
  [[maybe_unused]] const Features cpu = detect();
  std::vector<Build> builds;
#ifdef SELFRIGHT_HAS_avx512vnni
  if (cpu.avx512_vnni) builds.push_back({"avx512vnni", &avx512vnni::kKernels});
#endif
#ifdef SELFRIGHT_HAS_avx512bf16
  if (cpu.avx512_bf16) {
    builds.insert(cpu.fast_bf16 ? builds.begin() : builds.end(),
                  {"avx512bf16", &avx512bf16::kKernels});
  }
#endif
#ifdef SELFRIGHT_HAS_avx512
  if (cpu.avx512) builds.push_back({"avx512", &avx512::kKernels});
#endif
#ifdef SELFRIGHT_HAS_avxvnni
  if (cpu.avx_vnni) builds.push_back({"avxvnni", &avxvnni::kKernels});
#endif
#ifdef SELFRIGHT_HAS_avx2
  if (cpu.avx2) builds.push_back({"avx2", &avx2::kKernels});
#endif
#ifdef SELFRIGHT_HAS_neon
  if (cpu.neon_dot) builds.push_back({"neon", &neon::kKernels});
#endif
#ifdef SELFRIGHT_HAS_portable
  builds.push_back({"portable", &portable::kKernels});
#endif
  return builds;
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Build& build : runnable_builds()) names.push_back(build.name);
  return names;
}

const Kernels& kernels_for(const std::string& isa) {
  const std::vector<Build> builds = runnable_builds();
  const auto found = std::find_if(builds.begin(), builds.end(),
                                  [&](const Build& build) { return build.name == isa; });
  check(found != builds.end(), "this CPU cannot run the instruction set ", isa);
  return *found->kernels;
}

}  // namespace selfright
