add_subdirectory(bench)
add_subdirectory(moe-opt)
