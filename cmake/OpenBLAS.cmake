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
  src/cblas/attention.cc src/cblas/conv.cc src/cblas/entry.cc src/cblas/gemm.cc src/cblas/rows.cc)
# Neither changes a result. They let loops with reductions and comparisons be vectorized.
target_compile_options(relax_blas_cblas PRIVATE -fopenmp-simd -fno-trapping-math -fno-math-errno)
target_include_directories(relax_blas_cblas SYSTEM PRIVATE "${openblas_lib}/../include")
target_link_libraries(relax_blas_cblas PRIVATE "${OPENBLAS_LIBRARY}" Threads::Threads)
set_property(TARGET relax_blas_cblas APPEND PROPERTY
  INSTALL_RPATH "$ORIGIN/../../scipy_openblas32/lib")
