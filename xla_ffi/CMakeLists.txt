python_says(pybind11_DIR "import pybind11; print(pybind11.get_cmake_dir())")
find_package(pybind11 CONFIG REQUIRED)
if(NOT XLA_INCLUDE_DIR)
  python_says(XLA_INCLUDE_DIR "import jaxlib; print(list(jaxlib.__path__)[0] + '/include')")
endif()

# A module is outside the package, so that a checkout's jax_ep/ finds the installed kernels.
function(add_module module core)
  pybind11_add_module(${module} NO_EXTRAS handlers.cc module.cc registry.cc)
  target_compile_definitions(${module} PRIVATE JAX_EP_MODULE=${module})
  target_include_directories(${module} SYSTEM PRIVATE ${XLA_INCLUDE_DIR})
  target_link_libraries(${module} PRIVATE ${core})
  # Keeps the static CUDA runtime's symbols from meeting those of JAX's.
  target_link_options(${module} PRIVATE -Wl,--exclude-libs,ALL)
  install(TARGETS ${module} LIBRARY DESTINATION . COMPONENT ${module})
endfunction()

if(JAX_EP_HOST)
  # Optimising the bindings would be a quarter of the build, and they are not on a call's path.
  set_source_files_properties(module.cc PROPERTIES COMPILE_OPTIONS -O0)
  add_module(_jax_ep_host jax_ep_core)
else()
  add_module(_jax_ep_cuda jax_ep_core)
endif()
if(NVSHMEM_ROOT)
  add_module(_jax_ep_nvshmem jax_ep_nodes)
endif()
