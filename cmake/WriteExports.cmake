# A script that writes the three linker inputs of the private interface into DIRECTORY:
#   exports.map   TEMPLATE, with a hash of VERSION and HEADERS
#   aliases.ld    gives each function in SYMBOLS a second name, which the library exports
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

file(STRINGS ${SYMBOLS} functions REGEX "^gs_")
if(NOT HAS_CUDA)
  list(REMOVE_ITEM functions gs_captures_may_register gs_cuda_runtime)
endif()
set(aliases "")
set(imports "")
foreach(function IN LISTS functions)
  string(APPEND aliases "__wrap_${function} = ${function};\n")
  string(APPEND imports "-Wl,--wrap=${function}\n")
endforeach()
file(WRITE ${DIRECTORY}/aliases.ld "${aliases}")
file(WRITE ${DIRECTORY}/imports.rsp "${imports}")
