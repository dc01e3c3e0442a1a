add_subdirectory(ceilings)
