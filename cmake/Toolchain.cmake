# Compiler and linker settings for every target of this project.
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_definitions(_GNU_SOURCE)
# The headers that go with glibc 2.28 are older than this call, which the running kernel may have.
include(CheckSymbolExists)
check_symbol_exists(SYS_pidfd_open sys/syscall.h HAVE_SYS_PIDFD_OPEN)
if(NOT HAVE_SYS_PIDFD_OPEN)
  add_compile_definitions(SYS_pidfd_open=434)
endif()
# Fused multiply-adds would make results depend on the compiler and the processor.
set(c_flags -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2
            -ffp-contract=off)
if(GRADSYNC_WERROR)
  list(APPEND c_flags -Werror)
endif()
if(GRADSYNC_SANITIZE)
  list(APPEND c_flags -fsanitize=${GRADSYNC_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${GRADSYNC_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")
# RUNPATH, unlike RPATH, lets LD_LIBRARY_PATH choose another CUDA runtime or NCCL.
add_link_options(LINKER:--enable-new-dtags LINKER:--as-needed)
