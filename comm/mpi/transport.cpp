#include <cstring>

#include <ATen/ops/empty_like.h>

#include <lockstep/comm/mpi/api.h>
#include <lockstep/comm/mpi/mpi.h>
#include <lockstep/comm/reduce.h>

namespace lockstep::detail {
namespace {

using Kind = Collective::Kind;

// MPI counts in ints, and allocates a temporary of the size of each message.
constexpr int64_t kChunk = int64_t{1} << 26;

// MPI has no 16-bit floats, and its min and max lose NaNs. It calls this on pairs of ranks.
template <at::ScalarType kDtype, Reduce kOp>
void combine(void* input, void* output, int* count, MPI_Datatype* /*type*/) {
  auto* const target = static_cast<std::byte*>(output);
  const std::array<const std::byte*, 2> sources{static_cast<std::byte*>(input), target};
  reduce(kDtype, kOp, sources, std::array{target}, *count * at::elementSize(kDtype));
}

class MpiTransport final : public Transport {
 public:
  MpiTransport() {
    check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &comm_));
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm_, &rank_);
    MPI_Comm_size(comm_, &size_);
    MPI_Query_thread(&thread_support_);
    define_operations<at::kFloat, at::kDouble, at::kBFloat16, at::kHalf, at::kLong, at::kInt,
                      at::kByte>();
  }

  // Blocking calls on the queue's thread: MPI moves data only while somebody calls it, and its
  // blocking collectives are twice as fast as the others.
  Transfer prepare(const Collective& collective) override {
    return {.run = [this, collective](const auto&) { run(collective); }};
  }

  bool may_run_in_background() const override { return thread_support_ == MPI_THREAD_MULTIPLE; }

  void shut_down() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized != 0) return;
    for (auto& [key, operation] : operations_) MPI_Op_free(&operation);
    MPI_Comm_free(&comm_);
  }

 private:
  template <at::ScalarType... kDtypes>
  void define_operations() {
    const auto define = [this](at::ScalarType dtype, Reduce op, MPI_User_function* function) {
      check_mpi(MPI_Op_create(function, /*commute=*/1, &operations_[{dtype, op}]));
    };
    (define(kDtypes, Reduce::sum, combine<kDtypes, Reduce::sum>), ...);
    (define(kDtypes, Reduce::min, combine<kDtypes, Reduce::min>), ...);
    (define(kDtypes, Reduce::max, combine<kDtypes, Reduce::max>), ...);
  }

  struct Arithmetic {
    MPI_Datatype type;
    MPI_Op operation;
  };

  Arithmetic arithmetic(const Collective& collective) const {
    const at::ScalarType dtype = collective.input.scalar_type();
    if (collective.op == Reduce::sum && dtype == at::kFloat) return {MPI_FLOAT, MPI_SUM};
    const std::map<size_t, MPI_Datatype> of_width{
        {1, MPI_UINT8_T}, {2, MPI_UINT16_T}, {4, MPI_UINT32_T}, {8, MPI_UINT64_T}};
    return {of_width.at(at::elementSize(dtype)), operations_.at({dtype, collective.op})};
  }

  void run(const Collective& collective) const {
    const at::Tensor input = collective.input.tensor_data().view(-1);
    const at::Tensor output = collective.output.tensor_data().view(-1);
    switch (collective.kind) {
      case Kind::all_reduce:
        return all_reduce(output, arithmetic(collective));
      case Kind::reduce_scatter:
        return reduce_scatter(output, input, arithmetic(collective));
      case Kind::all_gather:
        return all_gather(output.view(at::kByte), input.view(at::kByte));
      case Kind::broadcast:
        return broadcast(output.view(at::kByte), collective.root);
    }
  }

  static int count(const at::Tensor& tensor) { return static_cast<int>(tensor.numel()); }

  static void copy(const at::Tensor& to, const at::Tensor& from) {
    if (to.data_ptr() != from.data_ptr()) std::memmove(to.data_ptr(), from.data_ptr(), to.nbytes());
  }

  void all_reduce(const at::Tensor& data, Arithmetic how) const {
    for (const at::Tensor& chunk : data.split(kChunk)) {
      check_mpi(MPI_Allreduce(MPI_IN_PLACE, chunk.data_ptr(), count(chunk), how.type, how.operation,
                              comm_));
    }
  }

  void reduce_scatter(const at::Tensor& output, const at::Tensor& input, Arithmetic how) const {
    // Each column of chunks is one call. MPI forbids an output that lies inside the input.
    const auto inputs = input.view({size_, -1}).split(kChunk, 1);
    const auto outputs = output.split(kChunk);
    for (size_t chunk = 0; chunk < inputs.size(); ++chunk) {
      const at::Tensor result = at::empty_like(outputs[chunk]);
      check_mpi(MPI_Reduce_scatter_block(inputs[chunk].contiguous().data_ptr(), result.data_ptr(),
                                         count(result), how.type, how.operation, comm_));
      copy(outputs[chunk], result);
    }
  }

  void all_gather(const at::Tensor& output, const at::Tensor& input) const {
    const at::Tensor slices = output.view({size_, -1});
    copy(slices[rank_], input);
    if (input.numel() > kChunk) {
      for (int rank = 0; rank < size_; ++rank) broadcast(slices[rank], rank);
      return;
    }
    check_mpi(MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, output.data_ptr(), count(input),
                            MPI_BYTE, comm_));
  }

  void broadcast(const at::Tensor& bytes, int root) const {
    for (const at::Tensor& chunk : bytes.split(kChunk)) {
      check_mpi(MPI_Bcast(chunk.data_ptr(), count(chunk), MPI_BYTE, root, comm_));
    }
  }

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  int thread_support_ = MPI_THREAD_SINGLE;
  std::map<std::pair<at::ScalarType, Reduce>, MPI_Op> operations_;
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport() { return std::make_unique<MpiTransport>(); }

}  // namespace lockstep::detail
