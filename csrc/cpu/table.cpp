#include "cpu/vec.h"

namespace pyrep::PYREP_ISA {

// Only to be called on a CPU that has this instruction set.
Kernels kernels(const char* name) {
  Kernels table{};
  table.name = name;
  PYREP_CPU_KERNELS(PYREP_ASSIGN_KERNEL)
  return table;
}

}  // namespace pyrep::PYREP_ISA
