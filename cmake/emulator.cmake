# Compiles the CUDA sources as C++ against tests/gpu/emulator, so that they run without a GPU.
enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    message(FATAL_ERROR "the emulator needs g++")
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -g1")

set(emulator ${PROJECT_SOURCE_DIR}/tests/gpu/emulator)
include_directories(BEFORE ${emulator}/include)
# What is aligned to less than its type faults on a GPU too.
set(checks -fsanitize=alignment,bounds -fno-sanitize-recover=all)
set(cxx_options -march=native -fno-strict-aliasing -fno-exceptions -fno-extern-tls-init
                -fcf-protection=none -Wno-narrowing)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")
add_link_options(${checks} LINKER:--wrap=machine_has_gpu,--undefined=__wrap_machine_has_gpu)

# The stand-ins of tests/fakes give the facts of a machine with two GPUs, which reach only host memory.
set(machine ${PROJECT_BINARY_DIR}/machine)
file(MAKE_DIRECTORY ${machine}/dev/shm)
file(WRITE ${machine}/peer_access 0)
file(WRITE ${machine}/libnccl.so.2 "") # ends the search before it reaches a real one
file(CREATE_LINK ../tests/fakes/libfake_cuda.so ${machine}/libcuda.so.1 SYMBOLIC)
file(CREATE_LINK ../tests/fakes/libfake_nvml.so ${machine}/libnvidia-ml.so.1 SYMBOLIC)
set(CMAKE_BUILD_RPATH ${machine})
add_compile_definitions(LOCKSTEP_CUDA EMULATED_MACHINE="${machine}")

function(append_emulated list folder)
    set(kept ${ARGN})
    list(FILTER kept EXCLUDE REGEX "(_sm90|/cublas)\\.cu$") # libraries.cpp stands in for these
    if(kept)
        set_source_files_properties(${kept} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${checks}")
    endif()
    if(folder STREQUAL kernels)
        file(GLOB own CONFIGURE_DEPENDS ${emulator}/*.cpp)
    endif()
    set(${list} ${${list}} ${kept} ${own} PARENT_SCOPE)
endfunction()
