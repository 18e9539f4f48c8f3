# After CUDA.cmake, whose library this one uses for streams, scratch memory and constants.
relax_blas_wheel_folders(cudnn_roots nvidia/cudnn)
list(APPEND cudnn_roots $ENV{CUDNN_PATH} ${cuda_roots})
find_path(CUDNN_INCLUDE cudnn_graph.h HINTS ${cudnn_roots} PATH_SUFFIXES include NO_CACHE)
find_library(CUDNN libcudnn.so.9 HINTS ${cudnn_roots} PATH_SUFFIXES lib lib64 NO_CACHE)
if(NOT CUDNN_INCLUDE OR NOT CUDNN)
  message(FATAL_ERROR "cuDNN 9 was not found. Build with pip's build isolation, which fetches it, "
    "or set CUDNN_PATH, or leave the backend out with RELAX_BLAS_CUDNN=OFF.")
endif()

# These kernels use nothing newer than sm_80, so one PTX gives the code of each family.
relax_blas_cuda_object(cudnn/attention_helpers
  "-gencode=arch=compute_80,code=[sm_80,sm_90,sm_100,sm_120,compute_80]")

relax_blas_add_library(relax_blas_cudnn src/cudnn/attention_graph.cc src/cudnn/attention_kernel.cc
  src/cudnn/conv_kernel.cc src/cudnn/entry.cc src/cudnn/graph.cc src/cudnn/library.cc
  attention_helpers.o)
target_include_directories(relax_blas_cudnn SYSTEM PRIVATE "${CUDNN_INCLUDE}")
target_link_libraries(relax_blas_cudnn PRIVATE relax_blas_cuda "${CUDART}" "${CUDNN}")
set_property(TARGET relax_blas_cudnn APPEND PROPERTY
  INSTALL_RPATH "$ORIGIN/../../nvidia/cu13/lib" "$ORIGIN/../../nvidia/cudnn/lib")
