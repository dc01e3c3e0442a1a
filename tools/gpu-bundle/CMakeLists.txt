# The programs of `make gpu-bundle`: the target gpu-bundle-programs builds them,
# and pack.sh installs this folder and moe-tools.
# The default build does neither.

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

set(programs moe-ceilings moe-emulate moe-nccl-tests moe-runtime-tests)
add_custom_target(gpu-bundle-programs)
add_dependencies(gpu-bundle-programs ${programs} moe-tools)

set_target_properties(moe-nccl-tests moe-runtime-tests PROPERTIES
  INSTALL_RPATH "$ORIGIN/../lib" BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS ${programs} DESTINATION bin)
install(TARGETS CudaModule NcclModule DESTINATION lib)
install(TARGETS MoEEmulatedDriver DESTINATION lib/moe-emulate)
install(FILES $<TARGET_FILE_DIR:MoEEmulatedDriver>/libnccl.so.2 DESTINATION lib/moe-emulate)
