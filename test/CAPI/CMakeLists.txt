add_executable(CompilerTest CompilerTest.c)
target_link_libraries(CompilerTest PRIVATE moe-compiler)
set_target_properties(CompilerTest PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_test(NAME CompilerAPI COMMAND CompilerTest)
