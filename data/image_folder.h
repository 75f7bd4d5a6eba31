#pragma once

#include <lockstep/data/dataset.h>
#include <lockstep/data/images/transforms.h>
#include <lockstep/data/listing.h>

namespace lockstep::data {

/// Labels each file by the place of its folder in `classes`. Throws for a folder that is not there.
/// Without `classes`, every label is -1. An image that cannot be read is left out of its batch.
std::unique_ptr<Classified> open_images(Listing listing, const std::vector<std::string>* classes,
                                        ImageOptions options);

/// Moves about that part of each folder's files to a listing of their own. Which files depends on
/// the seed and on their names alone.
Listing split_off(Listing& listing, double fraction, uint64_t seed);

}  // namespace lockstep::data
