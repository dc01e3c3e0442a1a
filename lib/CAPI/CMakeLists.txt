add_library(MoECAPI OBJECT Compiler.cpp Signals.cpp)
target_link_libraries(MoECAPI PUBLIC MoEDriver MoEImport)
target_precompile_headers(MoECAPI REUSE_FROM MoEPrecompiled)

set(remove_on_signal
  _ZN4llvm3sys18RemoveFileOnSignalENS_9StringRefEPNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE)
set_source_files_properties(Signals.cpp PROPERTIES
  COMPILE_DEFINITIONS MOE_REMOVE_ON_SIGNAL="${remove_on_signal}")
target_link_options(MoECAPI INTERFACE LINKER:--wrap=${remove_on_signal})

add_library(MoECAPIStatus OBJECT Status.cpp)
target_link_libraries(MoECAPIStatus PRIVATE moe-runtime)

# moe_add_compiler_library(NAME)
# Adds a libmoe-compiler.so, which holds the C API and all that it needs of LLVM.
function(moe_add_compiler_library name)
  set(exports ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Exports.map)
  add_library(${name} SHARED)
  target_link_libraries(${name} PUBLIC moe-runtime PRIVATE MoECAPI MoECAPIStatus)
  # Caches know the compiler by its build id. LLVM cannot be unloaded.
  target_link_options(${name} PRIVATE
    LINKER:--version-script=${exports},--undefined-version,--build-id,-z,nodelete)
  set_target_properties(${name} PROPERTIES
    OUTPUT_NAME moe-compiler SOVERSION 1 LINK_DEPENDS ${exports})
  if(MOE_STATIC_TOOLS)
    moe_link_static_upstream(${name})
  else()
    target_link_libraries(${name} PRIVATE MoEUpstream)
  endif()
endfunction()

moe_add_compiler_library(moe-compiler)
