#pragma once

#include <lockstep/data/dataset.h>
#include <lockstep/trainer/run/fingerprint.h>

// What the trainer can tell about the samples of any dataset.
namespace lockstep::trainer {

/// The files that the samples are named for, if they are. Of more than `most`, it takes an even
/// selection.
Paths files_of(const data::Dataset& dataset, int64_t most = INT64_MAX);

/// The number of validation samples that are in the training data too, with the same bytes. Unless
/// it is `thorough`, it does not compare sets that take long to read.
int64_t count_shared_samples(const data::Dataset& train, const data::Dataset& val, bool thorough);

}  // namespace lockstep::trainer
