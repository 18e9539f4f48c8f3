relax_blas_wheel_folders(openblas_folders scipy_openblas32)
find_library(OPENBLAS_LIBRARY scipy_openblas HINTS ${openblas_folders} PATH_SUFFIXES lib NO_CACHE)
if(NOT OPENBLAS_LIBRARY)
  message(FATAL_ERROR
    "OpenBLAS was not found: pip install scipy-openblas32, or build with -DRELAX_BLAS_CBLAS=OFF")
endif()
cmake_path(GET OPENBLAS_LIBRARY PARENT_PATH openblas_lib)

# In the core, so that a host can limit the threads before the first call has loaded this backend.
find_package(Threads REQUIRED)
target_sources(relax_blas PRIVATE src/cblas/threads.cc)
target_link_libraries(relax_blas PRIVATE Threads::Threads)

relax_blas_add_library(relax_blas_cblas
  src/cblas/attention.cc src/cblas/conv.cc src/cblas/entry.cc src/cblas/epilogue.cc
  src/cblas/gemm.cc src/cblas/instruction_sets.cc src/cblas/multiply.cc src/cblas/packing.cc
  src/cblas/paged_attention.cc src/cblas/rows.cc)
target_include_directories(relax_blas_cblas SYSTEM PRIVATE "${openblas_lib}/../include")
target_link_libraries(relax_blas_cblas PRIVATE "${OPENBLAS_LIBRARY}" Threads::Threads)
set_property(TARGET relax_blas_cblas APPEND PROPERTY
  INSTALL_RPATH "$ORIGIN/../../scipy_openblas32/lib")

# Compiles the Floats or the Integers of src/cblas/simd for an instruction set, with these flags.
function(relax_blas_add_simd kind name)
  string(TOLOWER "${kind}" file)
  add_library(${file}_${name} OBJECT src/cblas/simd/${file}.cc)
  target_include_directories(${file}_${name} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_compile_definitions(${file}_${name} PRIVATE RELAX_BLAS_TABLE=k${kind}_${name})
  target_compile_options(${file}_${name} PRIVATE -ffp-contract=fast -fno-math-errno
    -fno-trapping-math -Wall -Wextra $<$<BOOL:${RELAX_BLAS_WERROR}>:-Werror> ${ARGN})
  # The kernels unroll what should be, and -O3 would only take three times as long to compile them.
  target_compile_options(${file}_${name} PRIVATE "$<$<CONFIG:Release>:-O2;-ftree-vectorize>")
  set_target_properties(${file}_${name} PROPERTIES
    CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(relax_blas_cblas PRIVATE ${file}_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  relax_blas_add_simd(Floats neon)
  relax_blas_add_simd(Integers neon)
  relax_blas_add_simd(Integers neon_dotprod -march=armv8.2-a+dotprod)
else()
  set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns of the undefined vectors in its own intrinsics.
  set(avx512 -march=x86-64-v4 -mtune=icelake-server -mprefer-vector-width=512
    -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  foreach(kind Floats Integers)
    relax_blas_add_simd(${kind} sse2)
    relax_blas_add_simd(${kind} avx2 ${avx2})
    relax_blas_add_simd(${kind} avx512 ${avx512})
  endforeach()
  relax_blas_add_simd(Integers avx2_reduced ${avx2} -DRELAX_BLAS_REDUCED_RANGE)
  relax_blas_add_simd(Integers avx512_reduced ${avx512} -DRELAX_BLAS_REDUCED_RANGE)
  relax_blas_add_simd(Integers avx512_vnni ${avx512} -mavx512vnni)
endif()
