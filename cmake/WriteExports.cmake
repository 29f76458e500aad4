# A script that writes the three linker inputs of the private interface into DIRECTORY:
#   exports.map   TEMPLATE, with a hash of VERSION and HEADERS
#   aliases.ld    gives each gs_ function of ARCHIVE a second name, which the library exports
#   imports.rsp   makes the CUDA module and the command call those names
# If the library exported the plain names, a program's own gs_log() would replace the library's.
set(hashes ${VERSION})
foreach(header IN LISTS HEADERS)
  file(SHA256 ${header} hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA256 private_hash ${hashes})
string(SUBSTRING ${private_hash} 0 12 private_hash)
file(READ ${TEMPLATE} exports)
string(CONFIGURE "${exports}" exports @ONLY)
file(WRITE ${DIRECTORY}/exports.map "${exports}")

execute_process(COMMAND ${NM} --defined-only --extern-only ${ARCHIVE} OUTPUT_VARIABLE symbols
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " T gs_[a-z0-9_]+" functions "${symbols}")
string(REGEX REPLACE " T ([a-z0-9_]+);?" "__wrap_\\1 = \\1;\n" aliases "${functions}")
string(REGEX REPLACE " T ([a-z0-9_]+);?" "-Wl,--wrap=\\1\n" imports "${functions}")
file(WRITE ${DIRECTORY}/aliases.ld "${aliases}")
file(WRITE ${DIRECTORY}/imports.rsp "${imports}")
