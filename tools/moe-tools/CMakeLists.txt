# What the wheel and the GPU bundle install: a compiler library that also holds
# the tools, so that they carry LLVM once.

add_library(MoETools OBJECT Tools.cpp)
target_link_libraries(MoETools PUBLIC moe-compile-main moe-import-main moe-opt-main moe-run-main)
moe_add_compiler_library(moe-compiler-with-tools)
target_link_libraries(moe-compiler-with-tools PRIVATE MoETools)
target_link_options(moe-compiler-with-tools PRIVATE LINKER:--strip-all)

add_executable(moe-tools moe-tools.cpp)
target_link_libraries(moe-tools PRIVATE moe-compiler-with-tools)
set_target_properties(moe-compiler-with-tools moe-tools PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

set(rpath $ORIGIN/../lib)
if(NOT MOE_STATIC_TOOLS)
  list(APPEND rpath ${LLVM_LIBRARY_DIR})
endif()
set_target_properties(moe-compiler-with-tools moe-runtime moe-tools PROPERTIES
  INSTALL_RPATH "${rpath}" BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS moe-compiler-with-tools moe-runtime moe-tools
  RUNTIME DESTINATION bin LIBRARY DESTINATION lib NAMELINK_SKIP)
execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libgomp.so.1
  OUTPUT_VARIABLE libgomp OUTPUT_STRIP_TRAILING_WHITESPACE)
file(REAL_PATH ${libgomp} libgomp)
install(FILES ${libgomp} RENAME libgomp.so.1 DESTINATION lib)
