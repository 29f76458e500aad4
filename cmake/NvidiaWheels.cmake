# Sets NVIDIA_WHEELS to the directories of Python's `nvidia` package, which on many GPU machines
# holds the only NCCL and cuBLAS. The variable PYTHON chooses the interpreter.
function(add_nvidia_wheels)
  execute_process(COMMAND ${ARGN} -c "import nvidia; print(*nvidia.__path__, sep=';')"
                  OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(NVIDIA_WHEELS ${NVIDIA_WHEELS} ${found} PARENT_SCOPE)
endfunction()

if(DEFINED NVIDIA_WHEELS)
  return()
endif()
# The interpreter that runs pip comes first. pip hides the installed packages from a build by means
# of PYTHONPATH, which -E ignores.
if(SKBUILD)
  add_nvidia_wheels(${Python_EXECUTABLE} -E)
endif()
find_program(NCCL_PYTHON NAMES $ENV{PYTHON} python3 python)
if(NCCL_PYTHON AND SKBUILD)
  add_nvidia_wheels(${NCCL_PYTHON} -E)
elseif(NCCL_PYTHON)
  add_nvidia_wheels(${NCCL_PYTHON})
endif()
