cmake_minimum_required(VERSION 3.24)
# An install without the kernels needs no compiler.
project(jax_ep LANGUAGES NONE)

# A setting comes from -D, else from the environment, else from its default.
macro(setting name default help)
  if(NOT DEFINED ${name})
    set(${name} "${default}")
    if(NOT "$ENV{${name}}" STREQUAL "")
      set(${name} "$ENV{${name}}")
    endif()
  endif()
  message(STATUS "${name}=${${name}} (${help})")
endmacro()

setting(JAX_EP_CUDA auto "auto: build the kernels if nvcc is found; on: require them; off")
setting(JAX_EP_CUDA_ARCHS default "compute capabilities, such as 90 or 80,90")
setting(JAX_EP_NVSHMEM off "12 or 13, the CUDA version, to build the transport between nodes too")
option(JAX_EP_HOST "Build the kernels for host threads, for tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

if(JAX_EP_HOST)
  enable_language(CXX)
else()
  include(cmake/Cuda.cmake)
  if(NOT CMAKE_CUDA_COMPILER)
    return()
  endif()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

function(python_says variable code)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

if(NOT JAX_EP_HOST AND NOT JAX_EP_NVSHMEM STREQUAL "off")
  if(NOT CMAKE_CUDA_COMPILER_VERSION MATCHES "^${JAX_EP_NVSHMEM}\\.")
    message(FATAL_ERROR "Expected JAX_EP_NVSHMEM to be off or the major version of nvcc "
                        "(${CMAKE_CUDA_COMPILER_VERSION}), found '${JAX_EP_NVSHMEM}'.")
  endif()
  if(NOT NVSHMEM_ROOT)
    python_says(NVSHMEM_ROOT "import nvidia.nvshmem as n; print(list(n.__path__)[0])")
  endif()
endif()

add_subdirectory(csrc)
if(JAX_EP_SANITIZER)
  add_subdirectory(tests/native)
else()
  add_subdirectory(xla_ffi)
endif()
