# Links MLIR, LLVM and lld statically, from Debian's and Ubuntu's packages.
# Loading the shared libraries takes a tenth of a second and 80 MB.

string(COMPARE EQUAL "${LLVM_LIBRARY_DIR}" /usr/lib/llvm-22/lib is_packaged)
option(MOE_STATIC_TOOLS "Link moe-compile, moe-import and moe-run statically" ${is_packaged})

# The packages make their archives depend on the shared LLVM. A static program
# drops those dependencies, and the linker picks from every archive.
foreach(library lldCommon lldELF)
  get_target_property(needs ${library} INTERFACE_LINK_LIBRARIES)
  list(TRANSFORM needs REPLACE ".+" "$<$<NOT:$<BOOL:$<TARGET_PROPERTY:MOE_STATIC_UPSTREAM>>>:\\0>")
  set_target_properties(${library} PROPERTIES INTERFACE_LINK_LIBRARIES "${needs}")
endforeach()

function(moe_link_static_upstream program)
  set_target_properties(${program} PROPERTIES MOE_STATIC_UPSTREAM ON)
  file(GLOB archives ${LLVM_LIBRARY_DIR}/libMLIR*.a ${LLVM_LIBRARY_DIR}/libLLVM*.a)
  target_link_libraries(${program} PRIVATE MoEStandIns
    -Wl,--start-group $<TARGET_FILE:lldELF> $<TARGET_FILE:lldCommon> ${archives} -Wl,--end-group
    -l:libz.a -l:libzstd.a)
  target_link_options(${program} PRIVATE LINKER:--exclude-libs=ALL,--gc-sections)
  get_target_property(type ${program} TYPE)
  if(type STREQUAL EXECUTABLE)
    # At a fixed address, the tables of pointers are not copied to be relocated.
    set_target_properties(${program} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
    target_link_options(${program} PRIVATE -no-pie)
  endif()

  # lld initialises every back end that LLVM was built with.
  set(unused_back_ends ${LLVM_TARGETS_TO_BUILD})
  list(REMOVE_ITEM unused_back_ends AArch64 NVPTX X86)
  foreach(part TargetInfo Target TargetMC AsmPrinter AsmParser)
    list(TRANSFORM unused_back_ends REPLACE ".+"
      "LINKER:--defsym=LLVMInitialize\\0${part}=moeSkipBackEnd" OUTPUT_VARIABLE definitions)
    target_link_options(${program} PRIVATE ${definitions})
  endforeach()
endfunction()
