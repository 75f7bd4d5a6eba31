// How a CPU walks each problem, for any `Lanes`. These files have no include guards, because
// Highway compiles them once for each instruction set.
//
// A CPU's `Lanes` has kWidth channels in each value, and also loads and stores them. Those calls
// take the `count` of channels that are left, and loads give zeros beyond that. Their template
// argument is `float`, or void to have the array's type looked up.

#include <lockstep/ops/kernels/formulas.inl>

// Adds to a sum that one task has to itself, or `starts` it.
template <class Lanes>
LOCKSTEP_KERNEL void accumulate(const Array& sums, int64_t at, int count, typename Lanes::V value,
                                bool starts) {
  Lanes::template store<float>(
      sums, at, count, starts ? value : value + Lanes::template load<float>(sums, at, count));
}

LOCKSTEP_KERNEL float* floats(const Array& array) { return static_cast<float*>(array.data); }

// The rows of one task.
struct Rows {
  LOCKSTEP_KERNEL Rows(const RowProblem& p, int64_t task)
      : begin(task * p.rows_per_task), end(smaller(begin + p.rows_per_task, p.rows)) {}

  int64_t begin, end;
};

#include <lockstep/ops/kernels/cpu/conv.inl>
#include <lockstep/ops/kernels/cpu/norm.inl>
#include <lockstep/ops/kernels/cpu/pointwise.inl>
#include <lockstep/ops/kernels/cpu/scan.inl>
