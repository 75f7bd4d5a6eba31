find_package(PNG REQUIRED)
find_package(TIFF 4.5 REQUIRED)
find_package(libjpeg-turbo 3 CONFIG REQUIRED)
find_library(LOCKSTEP_WEBP_LIBRARY webp REQUIRED)
# The C library has iconv, but a prefix such as conda's hides its header with GNU's, which needs
# libiconv. FindIconv misses that, because it tries the compiler without the prefix's headers.
find_library(LOCKSTEP_ICONV_LIBRARY iconv)
add_library(lockstep_iconv INTERFACE)
if(LOCKSTEP_ICONV_LIBRARY)
  target_link_libraries(lockstep_iconv INTERFACE ${LOCKSTEP_ICONV_LIBRARY})
endif()

# Pixels are plain memory until they are normalised, so this part compiles without LibTorch.
lockstep_layer(
  images NO_TORCH
  SOURCES images/bmp.cpp images/decode.cpp images/exif.cpp images/picture.cpp images/pixel_ops.cpp
          images/png.cpp images/raster.cpp images/resize.cpp images/tiff.cpp images/tiff_tags.cpp
          images/transforms.cpp
  PUBLIC_HEADERS image_options.h random.h rotation.h)
target_link_libraries(lockstep_images PRIVATE libjpeg-turbo::turbojpeg PNG::PNG TIFF::TIFF
                                              ${LOCKSTEP_WEBP_LIBRARY})

lockstep_layer(
  datasets
  SOURCES csv.cpp dataset.cpp images.cpp listing.cpp loader.cpp prefetch.cpp
  PUBLIC_HEADERS csv.h dataset.h images.h loader.h)
target_link_libraries(lockstep_datasets PRIVATE lockstep_iconv)
target_include_directories(lockstep_datasets PRIVATE $<TARGET_PROPERTY:lockstep,INTERFACE_INCLUDE_DIRECTORIES>)

add_library(lockstep_data SHARED)
add_library(lockstep::data ALIAS lockstep_data)
set_target_properties(lockstep_data PROPERTIES EXPORT_NAME data)
lockstep_assemble(lockstep_data datasets images USES lockstep)
install(TARGETS lockstep_data EXPORT lockstep)
