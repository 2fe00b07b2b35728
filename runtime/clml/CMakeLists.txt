# The shim, as `clmlc clml build` makes it. The folder above adds this one if CLMLC_CLML_SDK is set.
string(REGEX REPLACE "[][*?]" "[\\0]" sdk_pattern "${CLMLC_CLML_SDK}")
file(GLOB_RECURSE headers "${sdk_pattern}/cl_qcom_ml_ops.h")
list(FILTER headers INCLUDE REGEX "/CL/cl_qcom_ml_ops\\.h$")
if(NOT headers)
  message(FATAL_ERROR "There is no CL/cl_qcom_ml_ops.h under ${CLMLC_CLML_SDK}. Set CLMLC_CLML_SDK "
                      "to the folder that you unpacked Qualcomm's Adreno OpenCL ML SDK to.")
endif()
list(GET headers 0 header)
string(REGEX REPLACE "/CL/[^/]*$" "" sdk_includes "${header}")

file(GLOB shim_sources CONFIGURE_DEPENDS "${root_pattern}/clml/*.c")
file(STRINGS "${header}" is_stand_in REGEX "CLMLC_STAND_IN")
if(is_stand_in)
  file(GLOB simulator_sources CONFIGURE_DEPENDS "${root_pattern}/clml/simulator/*.c")
  list(APPEND shim_sources ${simulator_sources})
endif()

add_library(clmlc_clml SHARED ${shim_sources})
set_target_properties(clmlc_clml PROPERTIES C_EXTENSIONS ON)
if(NOT CMAKE_LIBRARY_OUTPUT_DIRECTORY)
  set_target_properties(clmlc_clml PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
endif()
target_include_directories(clmlc_clml PRIVATE "${sdk_includes}")
target_link_libraries(clmlc_clml PRIVATE Threads::Threads)
# Older compilers only warn where the SDK's prototypes differ from the shim's calls.
target_compile_options(clmlc_clml PRIVATE -Werror=implicit-function-declaration
                       -Werror=int-conversion -Werror=incompatible-pointer-types
                       "$<$<BOOL:${CLMLC_WERROR}>:-Wall;-Wextra;-Werror>")
if(ANDROID)
  target_link_libraries(clmlc_clml PRIVATE -Wl,-z,max-page-size=16384,-z,common-page-size=16384)
endif()
install(TARGETS clmlc_clml)
