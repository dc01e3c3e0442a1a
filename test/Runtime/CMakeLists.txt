# Modules written by hand, which test the runtime apart from the compiler.
foreach(name CPUModule CudaModule HopperModule NcclModule RanksModule)
  add_library(${name} MODULE Inputs/${name}.c)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  set_target_properties(${name} PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endforeach()

function(add_runtime_test name module)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/lib)
  target_link_libraries(${name} PRIVATE moe-runtime GTest::gmock_main)
  target_compile_options(${name} PRIVATE -O0) # Halves the time to build them.
  target_compile_definitions(${name} PRIVATE MODULE_PATH="$<TARGET_FILE:${module}>")
  add_dependencies(${name} ${module})
endfunction()

add_runtime_test(RuntimeTest CPUModule
  Allocations.cpp
  CallTest.cpp
  LoadTest.cpp
  ParallelLoopTest.cpp
  ${PROJECT_SOURCE_DIR}/lib/Runtime/ParallelLoop.cpp)
target_link_libraries(RuntimeTest PRIVATE -l:libgomp.so.1)
add_test(NAME Runtime COMMAND RuntimeTest)
add_test(NAME Runtime.FewerThreads COMMAND RuntimeTest --gtest_filter=ParallelLoop.Hands*)
set_tests_properties(Runtime.FewerThreads PROPERTIES ENVIRONMENT OMP_THREAD_LIMIT=3)
set_tests_properties(Runtime Runtime.FewerThreads PROPERTIES TIMEOUT 600)

add_runtime_test(RanksTest RanksModule
  LayoutTest.cpp
  RanksTest.cpp
  ${PROJECT_SOURCE_DIR}/lib/Runtime/Layout.cpp)
add_test(NAME Runtime.Ranks COMMAND RanksTest)

# test_mpi.py starts these.
add_runtime_test(MpiTest RanksModule Allocations.cpp MpiTest.cpp)
find_path(OPEN_MPI_INCLUDE_DIR mpi.h NO_DEFAULT_PATH
  PATHS /usr/include/${CMAKE_LIBRARY_ARCHITECTURE}/openmpi)
find_library(OPEN_MPI_LIBRARY libmpi.so.40)
if(OPEN_MPI_INCLUDE_DIR AND OPEN_MPI_LIBRARY)
  add_runtime_test(OwnMpiTest RanksModule OwnMpiTest.cpp)
  target_include_directories(OwnMpiTest SYSTEM PRIVATE ${OPEN_MPI_INCLUDE_DIR})
  target_compile_definitions(OwnMpiTest PRIVATE OMPI_SKIP_MPICXX)
  target_link_libraries(OwnMpiTest PRIVATE ${OPEN_MPI_LIBRARY})
endif()

add_runtime_test(CudaRuntimeTest CudaModule CudaTest.cpp)
add_test(NAME Runtime.Cuda
  COMMAND moe-emulate $<TARGET_FILE:CudaRuntimeTest> --gtest_filter=-*DriverRefusals)
# The emulator fails a command whose requests it has refused.
add_test(NAME Runtime.CudaRefusals
  COMMAND moe-emulate $<TARGET_FILE:CudaRuntimeTest> --gtest_filter=*DriverRefusals)
set_tests_properties(Runtime.CudaRefusals PROPERTIES
  PASS_REGULAR_EXPRESSION "PASSED  . 1 test")

add_runtime_test(HopperRuntimeTest HopperModule HopperTest.cpp)
add_test(NAME Runtime.Hopper COMMAND moe-emulate --arch sm_90a $<TARGET_FILE:HopperRuntimeTest>)
# Results do not show how a kernel was started, but the trace does.
add_test(NAME Runtime.HopperStarts COMMAND moe-emulate --arch sm_90a --trace /dev/stdout
  $<TARGET_FILE:HopperRuntimeTest> --gtest_filter=*PassesTensorMaps*)
set_tests_properties(Runtime.HopperStarts PROPERTIES
  PASS_REGULAR_EXPRESSION "shared=0\n.*shared=0 dependent\n.*shared=0 cooperative\n")

# test_nccl.py starts its ranks.
add_runtime_test(NcclRuntimeTest NcclModule
  NcclTest.cpp
  ${PROJECT_SOURCE_DIR}/lib/Runtime/CudaDriver.cpp
  ${PROJECT_SOURCE_DIR}/lib/Runtime/NcclLibrary.cpp)

# Compiles only if the runtime's own declarations agree with NVIDIA's header.
find_path(CUDA_INCLUDE_DIR cuda.h HINTS /usr/local/cuda/include)
add_library(CudaDeclarations OBJECT CudaDeclarations.cpp)
target_include_directories(CudaDeclarations PRIVATE ${PROJECT_SOURCE_DIR}/lib)
target_link_libraries(CudaDeclarations PRIVATE moe-runtime)
if(CUDA_INCLUDE_DIR)
  target_include_directories(CudaDeclarations SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
endif()
