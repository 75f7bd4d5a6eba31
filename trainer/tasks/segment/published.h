#pragma once

#include <lockstep/trainer/model.h>

// Starting from published weights: those of a segmenter, or of a VMamba classifier.
namespace lockstep::trainer::segment {

/// These return the file under the model's names. For a classifier's, they add the initial values
/// of what it lacks, and note what was filled.
io::TensorFile for_vm_unet(Context& context, const Model& model, io::TensorFile file);
io::TensorFile for_upernet(Context& context, const Model& model, io::TensorFile file);

}  // namespace lockstep::trainer::segment
