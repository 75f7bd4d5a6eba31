#pragma once

// MPI's C interface, without the C++ bindings that the standard has withdrawn.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX

#include <array>
#include <stdexcept>

#include <mpi.h>

namespace lockstep::detail {

inline void check_mpi(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw std::runtime_error(text.data());
}

}  // namespace lockstep::detail
