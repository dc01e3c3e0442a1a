find_package(Threads REQUIRED)

add_executable(moe-ceilings moe-ceilings.cpp Arithmetic.cpp CPU.cpp)
target_link_libraries(moe-ceilings PRIVATE Threads::Threads)
# A debug build must not lower the ceilings.
target_compile_options(moe-ceilings PRIVATE -O2)
