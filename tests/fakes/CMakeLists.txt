# Stand-ins for NVIDIA's libraries, which tests/stand_ins.py puts on LD_LIBRARY_PATH. Each also comes in
# an old form that lacks the newer functions.
foreach(name cuda nvml nccl)
    add_library(fake_${name} MODULE ${name}.c)
    add_library(fake_${name}_old MODULE ${name}.c)
    target_compile_definitions(fake_${name}_old PRIVATE OLD_LIBRARY)
endforeach()

add_executable(lockstep_on_stand_ins ${PROJECT_SOURCE_DIR}/server/main.c device.c)
target_link_libraries(lockstep_on_stand_ins PRIVATE server)
target_link_options(lockstep_on_stand_ins PRIVATE LINKER:--wrap=device_open,--wrap=build_has_cuda)
