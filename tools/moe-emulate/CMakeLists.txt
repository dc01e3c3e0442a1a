add_library(MoEEmulatedDriver SHARED
  Driver/Context.cpp
  Driver/Device.cpp
  Driver/Driver.cpp
  Driver/Graph.cpp
  Driver/Launch.cpp
  Driver/Memory.cpp
  Driver/Module.cpp
  Driver/PinnedMemory.cpp
  Driver/Scheduler.cpp
  Driver/Stream.cpp
  Driver/TensorMap.cpp
  Instructions/BulkCopy.cpp
  Instructions/Compare.cpp
  Instructions/Control.cpp
  Instructions/Convert.cpp
  Instructions/Copy.cpp
  Instructions/Float.cpp
  Instructions/Integer.cpp
  Instructions/Matrix.cpp
  Instructions/Memory.cpp
  Instructions/Synchronize.cpp
  Instructions/Warpgroup.cpp
  Machine/Block.cpp
  Machine/GlobalHistory.cpp
  Machine/GlobalMemory.cpp
  Machine/Grid.cpp
  Machine/MemoryBarrier.cpp
  Machine/Ordering.cpp
  Machine/SharedMemory.cpp
  Machine/Warp.cpp
  Machine/WarpOrder.cpp
  Machine/WgmmaRegisters.cpp
  Nccl/Communicator.cpp
  Nccl/Exchange.cpp
  Nccl/Groups.cpp
  Nccl/Lifetime.cpp
  Nccl/Mesh.cpp
  Nccl/Serve.cpp
  Ptx/Lexer.cpp
  Ptx/Parser.cpp
  Ptx/Statement.cpp
  Ptx/Symbols.cpp)
target_include_directories(MoEEmulatedDriver PRIVATE .)
# PTX integers wrap, and its floats round where the program says. The lane loops
# need variable vector shifts and FMA to be fast.
target_compile_options(MoEEmulatedDriver PRIVATE
  -O2 -fwrapv -ffp-contract=off -fno-math-errno
  $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-march=x86-64-v3>)
# Products of 16-bit floats are exact in f32, so fusing them changes no sum.
set_source_files_properties(Instructions/Warpgroup.cpp PROPERTIES
  COMPILE_OPTIONS -ffp-contract=fast)
# Callers declare the entry points with types of their own.
target_compile_options(MoEEmulatedDriver PRIVATE
  $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
# A directory of its own keeps it away from programs that want the real driver.
set_target_properties(MoEEmulatedDriver PROPERTIES
  OUTPUT_NAME cuda
  SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/moe-emulate)
# NCCL works on the driver's streams and memory, so it is the same library under
# a second name. Its threads must not lose their code to a dlclose.
find_package(Threads REQUIRED)
target_link_libraries(MoEEmulatedDriver PRIVATE Threads::Threads)
target_link_options(MoEEmulatedDriver PRIVATE LINKER:-z,nodelete)
add_custom_command(TARGET MoEEmulatedDriver POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1
          $<TARGET_FILE_DIR:MoEEmulatedDriver>/libnccl.so.2)

add_executable(moe-emulate moe-emulate.cpp)
add_dependencies(moe-emulate MoEEmulatedDriver)
