# Sets GRADSYNC_HAS_CUDA and, if it is true, the settings for every .cu file.
set(GRADSYNC_HAS_CUDA OFF)
if(NOT GRADSYNC_CUDA)
  message(STATUS "gradsync: GRADSYNC_CUDA is off; building the host-only library")
  return()
endif()

# pip hides the output of a build that succeeds, so there the host-only library must be asked for.
function(leave_out_cuda reason)
  if(SKBUILD)
    message(FATAL_ERROR " gradsync: ${reason}.\n"
                        " To install without GPU support, set CMAKE_ARGS=-DGRADSYNC_CUDA=OFF")
  endif()
  message(NOTICE "gradsync: ${reason}; building the host-only library")
endfunction()

find_package(CUDAToolkit 12.1 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  leave_out_cuda("no CUDA toolkit 12.1 or later (put nvcc on the PATH, or set CUDAToolkit_ROOT)")
  return()
endif()
set(GRADSYNC_OLDEST_NCCL 2.27.3) # after a failure, older ones can hang or crash the process
find_package(NCCL ${GRADSYNC_OLDEST_NCCL})
if(NOT NCCL_FOUND)
  set(package "nvidia-nccl-cu${CUDAToolkit_VERSION_MAJOR}>=${GRADSYNC_OLDEST_NCCL}")
  leave_out_cuda(
    "no NCCL ${GRADSYNC_OLDEST_NCCL} or later (run pip install '${package}', or set NCCL_ROOT)")
  return()
endif()
find_package(Cublas)
if(NOT Cublas_FOUND)
  leave_out_cuda("no cuBLAS in the CUDA toolkit or in Python's nvidia package")
  return()
endif()
set(GRADSYNC_HAS_CUDA ON)

# For code that opens NVIDIA's libraries at run time: their headers, and where they were found.
add_library(gradsync_nvidia_headers INTERFACE)
target_include_directories(gradsync_nvidia_headers SYSTEM INTERFACE
                           ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS} ${CUBLAS_INCLUDE_DIR})
if(NOT GRADSYNC_PORTABLE) # on another machine, anybody might own these directories
  cmake_path(GET CUDA_cudart_LIBRARY PARENT_PATH cudart_directory)
  cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_directory)
  cmake_path(GET CUBLAS_LIBRARY PARENT_PATH cublas_directory)
endif()
string(REGEX REPLACE "(.+)\\.(.+)\\.(.+)" "\\1 * 10000 + \\2 * 100 + \\3" code
       ${GRADSYNC_OLDEST_NCCL})
math(EXPR GRADSYNC_OLDEST_NCCL_CODE ${code})
target_compile_definitions(gradsync_nvidia_headers INTERFACE
  GRADSYNC_CUDA_MAJOR=${CUDAToolkit_VERSION_MAJOR} GRADSYNC_CUDART_DIRECTORY="${cudart_directory}"
  GRADSYNC_NCCL_DIRECTORY="${nccl_directory}" GRADSYNC_CUBLAS_DIRECTORY="${cublas_directory}"
  GRADSYNC_OLDEST_NCCL="${GRADSYNC_OLDEST_NCCL}"
  GRADSYNC_OLDEST_NCCL_CODE=${GRADSYNC_OLDEST_NCCL_CODE})

# Code for one major architecture also runs on its later minors, and the PTX on all the rest.
set(architectures 75 80 90)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND architectures 100 120)
endif()
set(GRADSYNC_ARCHITECTURES "${architectures}" CACHE STRING
    "GPU architectures to compile machine code for; empty leaves only PTX")
list(TRANSFORM GRADSYNC_ARCHITECTURES APPEND -real OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
list(APPEND CMAKE_CUDA_ARCHITECTURES 75-virtual)

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
set(CMAKE_CUDA_STANDARD 17)
enable_language(CUDA)
# For the tests and scripts. The nvcc on the PATH may be a script that lies outside the toolkit.
set(GRADSYNC_CUDA_ROOT ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT} CACHE INTERNAL "")

# The system's libstdc++ would hide the newer one that a conda build of NCCL brings.
list(REMOVE_ITEM CMAKE_CUDA_IMPLICIT_LINK_LIBRARIES stdc++)

# No C++ run-time support, so that nothing needs libstdc++. Uncompressed PTX can be read by tools.
set(cuda_flags -Xcompiler=-Wall,-Wextra,-fno-exceptions,-fno-rtti,-fno-threadsafe-statics
               -Xptxas=-warn-spills,-warn-lmem-usage --no-compress --fmad=false)
if(GRADSYNC_WERROR)
  list(APPEND cuda_flags -Werror=all-warnings)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
