cmake_minimum_required(VERSION 3.22)
project(gradsync VERSION 0.3.0 LANGUAGES C
        DESCRIPTION "Gradient synchronisation for data-parallel training")

option(GRADSYNC_CUDA "Build the NCCL backend if the CUDA toolkit and NCCL are found" ON)
option(GRADSYNC_DEVELOPER "Build gpusim, the examples, benchmarks and tests" ${PROJECT_IS_TOP_LEVEL})
option(GRADSYNC_WERROR "Treat compiler warnings as errors" OFF)
option(GRADSYNC_PORTABLE "For scripts/wheel, which brings a module for each major CUDA version" OFF)
set(GRADSYNC_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
find_package(Threads REQUIRED)
include(Toolchain)
include(Cuda)

add_subdirectory(src)
include(Install)
if(GRADSYNC_DEVELOPER)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()
