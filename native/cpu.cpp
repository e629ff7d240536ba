// Which instruction sets this machine runs. Python asks the portable build.
#include "operators.h"

#if defined(__x86_64__)
#include <cpuid.h>

namespace {

bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// 0 for none, 1 for AVX2, 2 for AVX-512 too, and 3 for that with VNNI.
int level() {
  unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return 0;
  asm("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // The registers that the system saves.
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(saved, 0x6) || !has(b, bit_AVX2)) return 0;
  const unsigned wide = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
  if (!has(saved, 0xe0) || !has(b, wide)) return 1;
  return has(c, bit_AVX512VNNI) ? 3 : 2;
}

}  // namespace

EXPORTED int onnxtrain_runs_avx2() { return level() >= 1; }
EXPORTED int onnxtrain_runs_avx512() { return level() >= 2; }
EXPORTED int onnxtrain_runs_avx512vnni() { return level() >= 3; }

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

EXPORTED int onnxtrain_runs_dotprod() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }

#elif defined(__aarch64__) && defined(__APPLE__)

EXPORTED int onnxtrain_runs_dotprod() { return 1; }

#endif

EXPORTED int onnxtrain_runs_portable() { return 1; }
