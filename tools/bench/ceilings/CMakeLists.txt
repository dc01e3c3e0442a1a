find_package(Threads REQUIRED)

# The runtime's library keeps its CUDA driver private, so share the sources.
set(runtime ${PROJECT_SOURCE_DIR}/lib/Runtime)
add_executable(moe-ceilings moe-ceilings.cpp Arithmetic.cpp CPU.cpp CUDA.cpp
  ${runtime}/CudaDevice.cpp ${runtime}/CudaDriver.cpp)
target_include_directories(moe-ceilings PRIVATE ${runtime}
  $<TARGET_PROPERTY:moe-runtime,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(moe-ceilings PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# A debug build must not lower the ceilings.
target_compile_options(moe-ceilings PRIVATE -O2)
