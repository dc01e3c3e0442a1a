add_library(MoECAPI OBJECT Compiler.cpp)
target_link_libraries(MoECAPI PUBLIC MoEDriver MoEImport)
target_precompile_headers(MoECAPI REUSE_FROM MoEPrecompiled)

add_library(MoECAPIStatus OBJECT Status.cpp)
target_link_libraries(MoECAPIStatus PRIVATE moe-runtime)

# moe_add_compiler_library(NAME SOURCES...)
# Adds a libmoe-compiler.so, which holds the C API and all that it needs of LLVM.
function(moe_add_compiler_library name)
  set(exports ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Exports.map)
  add_library(${name} SHARED ${ARGN})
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
