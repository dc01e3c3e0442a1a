find_package(nlohmann_json 3.9 REQUIRED)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

add_library(moe-runtime SHARED
  Agreement.cpp
  CAPI.cpp
  CPUFeatures.cpp
  CallerWire.cpp
  CollectiveCall.cpp
  Communicator.cpp
  CommunicatorAPI.cpp
  CudaDevice.cpp
  CudaDriver.cpp
  CudaGraph.cpp
  CudaProgram.cpp
  CudaTrace.cpp
  Function.cpp
  HostCall.cpp
  HostDevice.cpp
  HostTransport.cpp
  Image.cpp
  Launcher.cpp
  Layout.cpp
  Manifest.cpp
  Module.cpp
  MpiLibrary.cpp
  MpiWire.cpp
  NcclComm.cpp
  NcclJoin.cpp
  NcclLibrary.cpp
  NcclTransport.cpp
  ParallelLoop.cpp
  Tensors.cpp)
target_include_directories(moe-runtime PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${DLPACK_INCLUDE_DIR}>)
# libgomp by its soname, so that a process with PyTorch has one pool of threads.
target_link_libraries(moe-runtime PRIVATE
  nlohmann_json::nlohmann_json -l:libgomp.so.1 ${CMAKE_DL_LIBS})
# Hidden visibility alone would still export the standard library's templates.
target_link_options(moe-runtime PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/Exports.map)
# MPI is finalised at exit, by code that must then still be loaded.
target_link_options(moe-runtime PRIVATE LINKER:-z,nodelete)
set_target_properties(moe-runtime PROPERTIES
  SOVERSION 1
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/Exports.map)
# Parsing one short text a module is not worth the time that optimising takes.
set_source_files_properties(Manifest.cpp PROPERTIES COMPILE_OPTIONS -O0)
