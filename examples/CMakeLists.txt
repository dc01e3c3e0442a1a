foreach(name run_layer run_ranks train)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE moe-runtime)
endforeach()
