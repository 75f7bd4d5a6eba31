#include "grid.h"

#include <boost/context/fiber.hpp>
#include <stdexcept>
#include <vector>

namespace lockstep::simulator {

constinit thread_local ThreadPosition position{};

namespace {

using boost::context::fiber;

constexpr size_t kStackBytes = size_t{64} << 10;

struct Warp {
  /// Masks of lanes.
  uint32_t alive = 0;
  uint32_t at_barrier = 0;
  uint32_t in_exchange = 0;
  uint64_t phase = 0;
  std::array<uint64_t, kWarpSize> offered{};
  std::array<uint64_t, kWarpSize> exchanged{};
};

// One block's threads. The same fibres serve every block of the grid.
class Block {
 public:
  Block(dim3 size, const std::function<void()>& kernel) {
    for (unsigned index = 0; index < size.x * size.y * size.z; ++index) {
      indices_.push_back({index % size.x, index / size.x % size.y, index / size.x / size.y});
      threads_.emplace_back(std::allocator_arg, boost::context::fixedsize_stack(kStackBytes),
                            [this, &kernel](fiber&& scheduler) -> fiber {
                              scheduler_ = std::move(scheduler);
                              while (!over_) run_thread(kernel);
                              return std::move(scheduler_);
                            });
    }
    warps_.resize((threads_.size() + kWarpSize - 1) / kWarpSize);
  }

  void run() {
    for (size_t index = 0; index < threads_.size(); ++index) {
      warps_[index / kWarpSize].alive |= 1U << (index % kWarpSize);
    }
    position.first_phase = position.block_phase + 1;
    for (bool alive = true; alive;) {
      ++position.block_phase;
      alive = false;
      for (size_t warp = 0; warp < warps_.size(); ++warp) {
        run_until_barrier(warp);
        alive |= warps_[warp].alive != 0;
        warps_[warp].at_barrier = 0;
      }
    }
  }

  /// Lets the fibres return, which is much faster than unwinding them.
  void finish() {
    over_ = true;
    for (fiber& thread : threads_) thread = std::move(thread).resume();
  }

  void barrier() {
    warp_->at_barrier |= own_lane();
    progressed_ = true;
    yield();
  }

  const std::array<uint64_t, kWarpSize>& exchange(uint32_t mask, uint64_t value,
                                                  bool orders_memory) {
    Warp& warp = *warp_;
    const uint32_t self = own_lane();
    warp.offered[position.lane] = value;
    warp.in_exchange |= self;
    progressed_ = true;
    while ((warp.in_exchange & self) != 0) {
      const uint32_t group = (mask | self) & warp.alive;
      if ((warp.in_exchange & group) != group) {
        yield();
        continue;
      }
      for (int lane = 0; lane < kWarpSize; ++lane) {
        if ((group >> lane & 1) != 0) warp.exchanged[lane] = warp.offered[lane];
      }
      if (orders_memory && group == warp.alive) position.warp_phase = ++warp.phase;
      warp.in_exchange &= ~group;
      progressed_ = true;
    }
    return warp.exchanged;
  }

 private:
  static uint32_t own_lane() { return 1U << position.lane; }

  void yield() { scheduler_ = std::move(scheduler_).resume(); }

  void run_thread(const std::function<void()>& kernel) {
    try {
      kernel();
    } catch (const std::runtime_error&) {
      failure_ = std::current_exception();
    }
    warp_->alive &= ~own_lane();
    progressed_ = true;
    yield();
  }

  void run_until_barrier(size_t index) {
    Warp& warp = *(warp_ = &warps_[index]);
    position.warp = static_cast<int>(index);
    position.warp_phase = warp.phase;
    while (warp.alive != warp.at_barrier) {
      progressed_ = false;
      for (int lane = 0; lane < kWarpSize; ++lane) {
        if (((warp.alive & ~warp.at_barrier) >> lane & 1) == 0) continue;
        const size_t thread = (index * kWarpSize) + lane;
        position.thread = indices_[thread];
        position.lane = lane;
        threads_[thread] = std::move(threads_[thread]).resume();
        if (failure_) std::rethrow_exception(failure_);
      }
      if (progressed_) continue;
      throw std::runtime_error("some lanes of a warp wait for others that never come.");
    }
  }

  std::vector<uint3> indices_;
  std::vector<Warp> warps_;
  Warp* warp_ = nullptr;
  bool progressed_ = false;
  bool over_ = false;
  std::exception_ptr failure_;
  fiber scheduler_;
  std::vector<fiber> threads_;
};

thread_local Block* running = nullptr;

}  // namespace

void run_grid(dim3 grid, dim3 block_size, const std::function<void()>& kernel) {
  Block block(block_size, kernel);
  running = &block;
  position.block_size = block_size;
  position.grid_size = grid;
  for (unsigned z = 0; z < grid.z; ++z) {
    for (unsigned y = 0; y < grid.y; ++y) {
      for (unsigned x = 0; x < grid.x; ++x) {
        position.block = {x, y, z};
        block.run();
      }
    }
  }
  block.finish();
}

void synchronize_block() { running->barrier(); }

void synchronize_warp(uint32_t mask) { running->exchange(mask, 0, true); }

const std::array<uint64_t, kWarpSize>& exchange_in_warp(uint32_t mask, uint64_t value) {
  return running->exchange(mask, value, false);
}

}  // namespace lockstep::simulator
