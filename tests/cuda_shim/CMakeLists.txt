# The binary again, with the .cu files compiled as C++ against the shim.
cmake_minimum_required(VERSION 3.26)
project(pyrep_cuda_shim LANGUAGES CXX)

set(PYREP_CSRC ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc CACHE PATH "The sources to build")
option(SANITIZE "Build with AddressSanitizer and alignment checks" OFF)
option(EMULATE_AVX512 "Add the avx512_bf16 kernels, compiled for AVX2" OFF)

add_compile_options(-O1 -fno-strict-aliasing -fcf-protection=none)
if(SANITIZE)
  # A GPU faults on a misaligned pack, where a CPU would not.
  add_compile_options(-g1 -fsanitize=address,alignment -fsanitize-undefined-trap-on-error)
  add_link_options(-fsanitize=address)
endif()
set(PYREP_WERROR ON CACHE BOOL "")
include(${PYREP_CSRC}/module.cmake)

if(EMULATE_AVX512)
  set(PYREP_ONLY_SETS avx512_bf16)
  add_instruction_set(avx512_bf16 ${avx2} -mbmi2 -Wno-psabi -include ${CMAKE_CURRENT_SOURCE_DIR}/../avx512_shim.h)
  target_compile_options(_native PRIVATE "-D__builtin_cpu_supports(feature)=true")
endif()

set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -Wno-unknown-pragmas)
target_sources(_native PRIVATE runtime.cpp ${cuda_sources})
target_include_directories(_native PRIVATE include)
target_compile_definitions(_native PRIVATE PYREP_WITH_CUDA PYREP_CUDA_SHIM PYREP_CUDA_TARGETS="shim")
