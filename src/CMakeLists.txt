add_library(gradsync_private_headers INTERFACE)
target_include_directories(gradsync_private_headers INTERFACE ${PROJECT_SOURCE_DIR}/include .)
target_link_libraries(gradsync_private_headers INTERFACE Threads::Threads m ${CMAKE_DL_LIBS})
# Nothing replaces the library's functions, so position-independent code may still inline them.
set(inlining $<$<COMPILE_LANGUAGE:C>:-fno-semantic-interposition>)

# The library's code, which unit tests link statically.
add_library(gradsync_internal STATIC)
target_compile_definitions(gradsync_internal PRIVATE GRADSYNC_VERSION_TEXT="${PROJECT_VERSION}")
target_compile_options(gradsync_internal PRIVATE ${inlining})
target_link_libraries(gradsync_internal PUBLIC gradsync_private_headers)
# An exit handler and abandoned threads may run after dlclose(), so the library stays loaded.
target_link_options(gradsync_internal INTERFACE LINKER:-z,nodelete)

file(GLOB_RECURSE headers RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.h)
list(FILTER headers EXCLUDE REGEX "^(cli|backend/cuda|backend/host)/")
set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
set(aliases ${CMAKE_CURRENT_BINARY_DIR}/aliases.ld)
set(imports ${CMAKE_CURRENT_BINARY_DIR}/imports.rsp)
add_custom_command(OUTPUT ${exports} ${aliases} ${imports} VERBATIM
  DEPENDS exports.map private_symbols.txt ${headers} ${PROJECT_SOURCE_DIR}/cmake/WriteExports.cmake
  COMMAND ${CMAKE_COMMAND} -DDIRECTORY=${CMAKE_CURRENT_BINARY_DIR} -DTEMPLATE=exports.map
          -DVERSION=${PROJECT_VERSION} "-DHEADERS=${headers}"
          -DSYMBOLS=private_symbols.txt -DHAS_CUDA=${GRADSYNC_HAS_CUDA}
          -P ${PROJECT_SOURCE_DIR}/cmake/WriteExports.cmake
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

add_library(gradsync SHARED $<TARGET_OBJECTS:gradsync_internal> ${exports})
add_library(gradsync::gradsync ALIAS gradsync)
target_include_directories(gradsync PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(gradsync PRIVATE gradsync_private_headers)
target_link_options(gradsync PRIVATE ${aliases} LINKER:--version-script=${exports},-z,nodelete)
set_target_properties(gradsync PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINKER_LANGUAGE C
  LINK_DEPENDS ${exports} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# For programs that call private functions of the shared library, as the command does.
add_library(gradsync_private INTERFACE)
target_link_options(gradsync_private INTERFACE @${imports})
target_link_libraries(gradsync_private INTERFACE gradsync gradsync_private_headers)

# Adds every C file of these directories, which are relative to the caller's.
function(add_source_directories target)
  list(TRANSFORM ARGN APPEND /*.c OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  target_sources(${target} PRIVATE ${sources})
endfunction()

add_source_directories(gradsync_internal net rules safetensors bootstrap control control/hub
                       membership core/group core/reducer core/recovery core/checkpoint
                       core/snapshot)
add_subdirectory(base)
add_subdirectory(backend)
add_subdirectory(cli)

# `make lint` builds this, to find a name that two private headers both define.
file(GLOB_RECURSE all_headers RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.h)
if(NOT GRADSYNC_HAS_CUDA)
  list(FILTER all_headers EXCLUDE REGEX "^backend/cuda")
endif()
list(FILTER all_headers EXCLUDE REGEX "_avx2\\.h$") # it needs its own compiler options
list(TRANSFORM all_headers REPLACE "(.+)" "#include \"\\1\"\n")
string(JOIN "" includes ${all_headers})
file(CONFIGURE OUTPUT all_headers.c CONTENT "${includes}")
add_library(gradsync_all_headers OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/all_headers.c)
target_include_directories(gradsync_all_headers PRIVATE ${PROJECT_SOURCE_DIR}/cuda)
target_link_libraries(gradsync_all_headers PRIVATE gradsync_private_headers
                      $<TARGET_NAME_IF_EXISTS:gradsync_nvidia_headers>)
