# The module with its CPU kernels. The wheel adds `cuda_sources` through nvcc, and the tests add
# them through their shim.
option(PYREP_WERROR "Fail on compiler warnings and on register spills" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

set(csrc ${CMAKE_CURRENT_LIST_DIR})
file(GLOB cpu_sources CONFIGURE_DEPENDS ${csrc}/cpu/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS ${csrc}/cuda/*.cu)
include_directories(${csrc})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${PYREP_WERROR}>:-Werror>>")

Python_add_library(_native MODULE WITH_SOABI ${csrc}/bindings.cpp)
target_link_libraries(_native PRIVATE pybind11::headers OpenMP::OpenMP_CXX)

# csrc/backends.h tests the CPU for these flags before it uses a set. The tests' builds save time by
# naming only the first few.
function(add_instruction_set name)
  if(DEFINED PYREP_ONLY_SETS AND NOT name IN_LIST PYREP_ONLY_SETS)
    return()
  endif()
  add_library(cpu_${name} OBJECT ${cpu_sources})
  target_compile_definitions(cpu_${name} PRIVATE PYREP_ISA=${name})
  target_compile_options(cpu_${name} PRIVATE -fno-math-errno -ffp-contract=fast ${ARGN})
  target_link_libraries(cpu_${name} PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(_native PRIVATE cpu_${name})
  target_compile_definitions(_native PRIVATE PYREP_WITH_${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mbmi2 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
endif()
