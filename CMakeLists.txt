cmake_minimum_required(VERSION 3.24)
project(relax_blas LANGUAGES CXX)

# A backend that is ON and cannot be built stops the build.
option(RELAX_BLAS_CBLAS "Build the CPU backend" ON)
option(RELAX_BLAS_CUDA "Build the cuBLASLt and CUTLASS backends" ON)
option(RELAX_BLAS_CUDNN "Build the cuDNN backend, if RELAX_BLAS_CUDA is on" ON)
set(RELAX_BLAS_ROCM AUTO CACHE STRING "Build the hipBLASLt backend: ON, OFF, or AUTO if ROCm is found")
option(RELAX_BLAS_WERROR "Treat warnings as errors" OFF)

include(cmake/Common.cmake)

relax_blas_add_library(relax_blas
  src/core/arguments.cc src/core/cpu_features.cc src/core/expression.cc
  src/core/external_allocator.cc src/core/formats/format_1.cc src/core/formats/format_2.cc
  src/core/loader.cc src/core/module.cc src/core/payload.cc src/core/size_classes.cc)
target_link_libraries(relax_blas PRIVATE ${CMAKE_DL_LIBS})

# Compiled once for each vendor, against its vendor.h.
set(RELAX_BLAS_GPU_SOURCES
  src/gpu/device.cc src/gpu/gpu_kernel.cc src/gpu/lt_kernel.cc src/gpu/lt_library.cc
  src/gpu/scratch.cc)

if(RELAX_BLAS_CBLAS)
  include(cmake/CPU.cmake)
endif()
if(RELAX_BLAS_CUDA)
  include(cmake/CUDA.cmake)
  if(RELAX_BLAS_CUDNN)
    include(cmake/CuDNN.cmake)
  endif()
endif()
if(RELAX_BLAS_ROCM)
  include(cmake/ROCm.cmake)
endif()
