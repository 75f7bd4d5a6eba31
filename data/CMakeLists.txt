find_package(ZLIB REQUIRED)
find_package(PNG REQUIRED)
find_package(libjpeg-turbo 3 CONFIG REQUIRED)
find_library(LOCKSTEP_WEBP_LIBRARY webp REQUIRED)

lockstep_layer(
  data
  USES io
  SOURCES arrays.cpp image_folder.cpp listing.cpp mix.cpp prefetch.cpp tokens.cpp)
target_link_libraries(lockstep_data PRIVATE lockstep_json ZLIB::ZLIB)

# Pixels are plain bytes until they are normalised, so this part compiles without LibTorch.
lockstep_layer(
  images NO_TORCH
  USES io
  SOURCES images/decode.cpp images/exif.cpp images/pixel_ops.cpp images/resize.cpp
          images/transforms.cpp)
target_link_libraries(lockstep_images PRIVATE libjpeg-turbo::turbojpeg PNG::PNG ${LOCKSTEP_WEBP_LIBRARY})
