#pragma once

#include <lockstep/version.h>
// That checks the C++ standard, so it comes first.

#include <lockstep/comm/errors.h>
#include <lockstep/comm/process_group.h>
#include <lockstep/core/activation_checkpointing.h>
#include <lockstep/core/checkpoints.h>
#include <lockstep/core/cuda_graphs.h>
#include <lockstep/core/data_loader.h>
#include <lockstep/core/data_parallel.h>
#include <lockstep/core/devices.h>
#include <lockstep/core/differentiable_collectives.h>
#include <lockstep/core/distributed_data_parallel.h>
#include <lockstep/core/ema.h>
#include <lockstep/core/metrics.h>
#include <lockstep/core/optimizer.h>
#include <lockstep/core/port_check.h>
#include <lockstep/core/precision.h>
#include <lockstep/core/schedule.h>
#include <lockstep/core/stop_signals.h>
#include <lockstep/core/sync_batch_norm.h>
#include <lockstep/core/trace.h>
#include <lockstep/core/weights.h>
#include <lockstep/io/file.h>
#include <lockstep/nn/as_block.h>
#include <lockstep/nn/block.h>
#include <lockstep/nn/layers.h>
#include <lockstep/nn/row_seeds.h>
#include <lockstep/nn/script_module.h>
