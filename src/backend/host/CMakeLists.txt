set(kernels kernels/portable.c kernels/matrix.c)
target_sources(gradsync_internal PRIVATE ${kernels})
add_source_directories(gradsync_internal .)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(gradsync_internal PRIVATE kernels/avx2.c kernels/processor_x86.c)
  set_property(SOURCE kernels/avx2.c TARGET_DIRECTORY gradsync_internal
               APPEND PROPERTY COMPILE_OPTIONS -mavx2 -mfma -mf16c -mprfchw)
  list(APPEND kernels kernels/avx2.c)
else()
  target_sources(gradsync_internal PRIVATE kernels/processor_generic.c)
endif()

# gcc vectorises and unrolls these loops only at -O3.
set_property(SOURCE ${kernels} TARGET_DIRECTORY gradsync_internal
             APPEND PROPERTY COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3>)
