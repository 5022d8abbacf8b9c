# The library, its headers, and a relocatable package for find_package(gramfit CONFIG).

include(CMakePackageConfigHelpers)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/gramfit")

install(TARGETS gramfit EXPORT gramfitTargets)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/cpp/include/gramfit" TYPE INCLUDE)
install(EXPORT gramfitTargets NAMESPACE gramfit:: DESTINATION "${package_folder}")
write_basic_package_version_file("${PROJECT_BINARY_DIR}/gramfitConfigVersion.cmake"
                                 COMPATIBILITY SameMinorVersion)
install(FILES "${CMAKE_CURRENT_LIST_DIR}/gramfitConfig.cmake"
              "${PROJECT_BINARY_DIR}/gramfitConfigVersion.cmake" DESTINATION "${package_folder}")
