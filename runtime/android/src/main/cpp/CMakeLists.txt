# Builds libclmlc_jni.so, with the C runtime inside it: for Android, or for a desktop JVM.
cmake_minimum_required(VERSION 3.18)
project(clmlc_jni LANGUAGES C)

# `clmlc android-library` copies the runtime here. In clmlc's own sources it lies further up.
set(runtime "${PROJECT_SOURCE_DIR}/clmlc")
if(NOT EXISTS "${runtime}")
  set(runtime "${PROJECT_SOURCE_DIR}/../../../..")
endif()
add_subdirectory("${runtime}" clmlc)

add_library(clmlc_jni SHARED jni.c)
set_target_properties(clmlc_jni PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_link_libraries(clmlc_jni PRIVATE clmlc)
if(NOT ANDROID)
  # The headers beside javac. FindJNI looks only in a list of folders, which many JDKs are not on.
  find_package(Java REQUIRED COMPONENTS Development)
  get_filename_component(javac "${Java_JAVAC_EXECUTABLE}" REALPATH)
  get_filename_component(headers "${javac}/../../include" ABSOLUTE)
  file(GLOB machine_header "${headers}/*/jni_md.h")
  get_filename_component(machine_headers "${machine_header}" DIRECTORY)
  target_include_directories(clmlc_jni PRIVATE "${headers}" "${machine_headers}")
endif()
