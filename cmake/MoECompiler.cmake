# Finds MLIR and defines how the compiler's libraries are built. LLVM's paths
# and flags stay on these targets, so that they never reach the runtime.

find_package(MLIR 22.1 REQUIRED CONFIG)
find_package(LLD REQUIRED CONFIG HINTS ${MLIR_DIR}/../lld)
list(APPEND CMAKE_MODULE_PATH ${MLIR_CMAKE_DIR} ${LLVM_CMAKE_DIR})
include(TableGen)
include(AddLLVM)
include(AddMLIR)

add_library(MoEHeaders INTERFACE)
target_include_directories(MoEHeaders INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(MoEHeaders SYSTEM INTERFACE
  ${PROJECT_BINARY_DIR}/include ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS})
# The compiler's time goes to LLVM and to generated code, so optimising our
# part of it further would only slow the build.
target_compile_options(MoEHeaders INTERFACE
  -fno-exceptions -ffunction-sections -fvisibility=default
  $<$<CONFIG:Release>:-O1>
  $<$<NOT:$<BOOL:${LLVM_ENABLE_RTTI}>>:-fno-rtti>
  "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")

# MLIR's headers take most of a file's compile time, so they are parsed once.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/Empty.cpp CONTENT "")
add_library(MoEPrecompiled OBJECT ${PROJECT_BINARY_DIR}/Empty.cpp)
target_link_libraries(MoEPrecompiled PRIVATE MoEHeaders)
target_precompile_headers(MoEPrecompiled PRIVATE
  <mlir/Dialect/Arith/IR/Arith.h>
  <mlir/Dialect/Func/IR/FuncOps.h>
  <mlir/Dialect/LLVMIR/LLVMDialect.h>
  <mlir/Dialect/Linalg/IR/Linalg.h>
  <mlir/Dialect/Math/IR/Math.h>
  <mlir/Dialect/SCF/IR/SCF.h>
  <mlir/Dialect/Tensor/IR/Tensor.h>
  <mlir/Dialect/Vector/IR/VectorOps.h>
  <mlir/IR/Matchers.h>
  <mlir/Pass/Pass.h>
  <mlir/Pass/PassManager.h>
  <mlir/Transforms/DialectConversion.h>
  <mlir/Transforms/GreedyPatternRewriteDriver.h>
  <llvm/ADT/TypeSwitch.h>
  <llvm/Support/CommandLine.h>
  <llvm/Support/FormatVariadic.h>
  <llvm/Support/JSON.h>)

# What an executable links to get MLIR and LLVM.
add_library(MoEUpstream INTERFACE)
if(TARGET MLIR)
  target_link_libraries(MoEUpstream INTERFACE MLIRExecutionEngine MLIR LLVM)
else()
  get_property(mlir_libraries GLOBAL PROPERTY MLIR_ALL_LIBS)
  target_link_libraries(MoEUpstream INTERFACE ${mlir_libraries})
endif()

# moe_add_library(NAME SOURCES... [LINK LIBRARIES...])
# Adds a static library that is compiled against MLIR's headers.
function(moe_add_library name)
  cmake_parse_arguments(arg "" "" "LINK" ${ARGN})
  add_library(${name} STATIC ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PUBLIC MoEHeaders ${arg_LINK})
  target_precompile_headers(${name} REUSE_FROM MoEPrecompiled)
  add_dependencies(${name} MoEGeneratedHeaders)
endfunction()

# moe_add_tool(NAME ENTRY SOURCES... [LINK LIBRARIES...])
# Adds the library NAME-main, which defines `int moe::ENTRY(int, char **)`, and
# the executable NAME that calls it. The split lets one binary hold every tool.
function(moe_add_tool name entry)
  moe_add_library(${name}-main ${ARGN})
  file(CONFIGURE OUTPUT ${name}-main.cpp CONTENT [[
namespace moe { int @entry@(int, char **); }
int main(int argc, char **argv) { return moe::@entry@(argc, argv); }
]] @ONLY)
  add_executable(${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}-main.cpp)
  target_link_libraries(${name} PRIVATE ${name}-main)
  # moe-opt holds all of MLIR, and plugins expect it to share theirs.
  if(MOE_STATIC_TOOLS AND NOT name STREQUAL moe-opt)
    moe_link_static_upstream(${name})
  else()
    target_link_libraries(${name} PRIVATE MoEUpstream)
  endif()
endfunction()
