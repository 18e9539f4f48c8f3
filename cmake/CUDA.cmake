# NVIDIA's wheels come first, then a toolkit. The wheels lack the unversioned library names that
# CMake's own CUDA support needs.
relax_blas_wheel_folders(cuda_roots nvidia/cu13)
list(APPEND cuda_roots $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda)
find_program(NVCC nvcc HINTS ${cuda_roots} PATH_SUFFIXES bin NO_CACHE)
find_path(CUDART_INCLUDE crt/host_defines.h HINTS ${cuda_roots} PATH_SUFFIXES include NO_CACHE)
find_path(CUBLAS_INCLUDE cublasLt.h HINTS ${cuda_roots} PATH_SUFFIXES include NO_CACHE)
find_library(CUDART libcudart.so.13 HINTS ${cuda_roots} PATH_SUFFIXES lib lib64 NO_CACHE)
find_library(CUBLASLT libcublasLt.so.13 HINTS ${cuda_roots} PATH_SUFFIXES lib lib64 NO_CACHE)
foreach(part NVCC CUDART_INCLUDE CUBLAS_INCLUDE CUDART CUBLASLT)
  if(NOT ${part})
    message(FATAL_ERROR "${part} of CUDA 13 was not found. Build with pip's build isolation, "
      "which fetches it, or set CUDA_HOME, or leave CUDA out with RELAX_BLAS_CUDA=OFF.")
  endif()
endforeach()

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
    "import runpy, sys; print(*runpy.run_path(sys.argv[1])['all_gencode_flags'](), sep=';', end='')"
    "${PROJECT_SOURCE_DIR}/relax_blas/host/arch.py"
  OUTPUT_VARIABLE gencode_flags COMMAND_ERROR_IS_FATAL ANY)

# Compiles src/`path`.cu to an object of the same name. Further arguments are nvcc's.
function(relax_blas_cuda_object path)
  cmake_path(GET path FILENAME name)
  add_custom_command(
    OUTPUT ${name}.o
    COMMAND "${NVCC}" -c -O3 -std=c++17 ${ARGN} --threads=0 -ccbin "${CMAKE_CXX_COMPILER}"
      -Xcompiler=-fPIC,-fvisibility=hidden "-I${PROJECT_SOURCE_DIR}/src" -MD -MF ${name}.d
      "${PROJECT_SOURCE_DIR}/src/${path}.cu" -o ${name}.o
    DEPFILE ${name}.d
    VERBATIM)
endfunction()

relax_blas_cuda_object(cuda/helpers ${gencode_flags})

relax_blas_add_library(relax_blas_cuda ${RELAX_BLAS_GPU_SOURCES}
  src/cuda/context.cc src/cuda/cublas_kernel.cc src/cuda/entry.cc src/cuda/format_1_kernel.cc
  src/cuda/generated_kernel.cc helpers.o)
target_include_directories(relax_blas_cuda PUBLIC src/cuda)
target_include_directories(relax_blas_cuda SYSTEM PUBLIC "${CUDART_INCLUDE}" "${CUBLAS_INCLUDE}")
target_link_libraries(relax_blas_cuda PRIVATE "${CUDART}" "${CUBLASLT}" ${CMAKE_DL_LIBS})
set_property(TARGET relax_blas_cuda APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../../nvidia/cu13/lib")

# The cutlass backend compiles these when a model is compiled.
install(DIRECTORY src/kernels DESTINATION include)
