# The programs of `make gpu-bundle`: the target gpu-bundle-programs builds them,
# and pack.sh installs this folder. The default build does neither.

add_executable(moe-tools moe-tools.cpp)
target_link_libraries(moe-tools PRIVATE moe-compile-main moe-import-main moe-opt-main moe-run-main)
moe_link_static_upstream(moe-tools)
# The runtime uses the host's libstdc++, and must not bind to the copy in here.
target_link_options(moe-tools PRIVATE -static-libstdc++ LINKER:--strip-all)

# The runtime's CUDA tests, but looking for their module in the current folder.
find_package(GTest REQUIRED)
function(add_bundled_test name module)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/lib)
  target_link_libraries(${name} PRIVATE moe-runtime GTest::gmock_main)
  target_compile_options(${name} PRIVATE -O0)
  target_compile_definitions(${name} PRIVATE MODULE_PATH="${module}.so")
  add_dependencies(${name} ${module})
endfunction()
add_bundled_test(moe-runtime-tests CudaModule test/Runtime/CudaTest.cpp)
add_bundled_test(moe-nccl-tests NcclModule
  test/Runtime/NcclTest.cpp lib/Runtime/CudaDriver.cpp lib/Runtime/NcclLibrary.cpp)

set(programs moe-ceilings moe-emulate moe-nccl-tests moe-runtime-tests moe-tools)
add_custom_target(gpu-bundle-programs)
add_dependencies(gpu-bundle-programs ${programs})

set_target_properties(moe-runtime moe-nccl-tests moe-runtime-tests moe-tools PROPERTIES
  INSTALL_RPATH "$ORIGIN/../lib" BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS ${programs} DESTINATION bin)
install(TARGETS moe-runtime CudaModule NcclModule DESTINATION lib)
install(TARGETS MoEEmulatedDriver DESTINATION lib/moe-emulate)
install(FILES $<TARGET_FILE_DIR:MoEEmulatedDriver>/libnccl.so.2 DESTINATION lib/moe-emulate)
execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libgomp.so.1
  OUTPUT_VARIABLE libgomp OUTPUT_STRIP_TRAILING_WHITESPACE)
file(REAL_PATH ${libgomp} libgomp)
install(FILES ${libgomp} RENAME libgomp.so.1 DESTINATION lib)
