// MPI moves data only while somebody calls it, and its blocking collectives do so by spinning, on a
// core that backward needs. Its other ones are half as fast, have no 16-bit floats, and add in an
// order of their own. So the ranks send each other their slices, and we do the waiting and adding.
#include <thread>

#include <lockstep/comm/cpu_collective.h>
#include <lockstep/comm/mpi/api.h>
#include <lockstep/comm/mpi/mpi.h>

namespace lockstep::detail {
namespace {

using namespace std::chrono_literals;
using Kind = Collective::Kind;

// What a rank receives in one round, from all the others together.
constexpr size_t kRound = size_t{4} << 20;
// Over TCP, a longer message waits for the receiver's go-ahead. That queues behind what the
// receiver is sending itself, so the two would take turns on a link that can carry both at once.
constexpr size_t kEager = size_t{60} << 10;

class MpiTransport final : public Transport {
 public:
  MpiTransport(const Alarm& alarm, bool one_host) : alarm_(alarm), one_host_(one_host) {
    check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &comm_));
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm_, &rank_);
    MPI_Comm_size(comm_, &size_);
    MPI_Query_thread(&thread_support_);
  }

  Transfer prepare(const Collective& collective) override {
    return {
        .run = [this, job = CpuCollective{collective, rank_, size_}](const auto&) { run(job); }};
  }

  bool detects_non_finite() const override { return true; }
  bool may_run_in_background() const override { return thread_support_ == MPI_THREAD_MULTIPLE; }

  void shut_down() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0) MPI_Comm_free(&comm_);
  }

 private:
  void run(const CpuCollective& job) {
    job.place_own_input();
    const size_t limit = job.is(Kind::broadcast) ? kRound : (kRound / size_ / kLine + 1) * kLine;
    for (size_t offset = 0; offset < job.slice(job.collective.root).bytes; offset += limit) {
      if (job.reduces()) reduce_piece(job, offset, limit);
      if (!job.is(Kind::reduce_scatter)) share_piece(job, offset, limit);
    }
  }

  void reduce_piece(const CpuCollective& job, size_t offset, size_t limit) {
    const Range own = job.slice(rank_).piece(offset, limit);
    inbox_.resize(limit * size_);
    Sources sources(size_, job.input + own.begin);
    for (int distance = 1; distance < size_; ++distance) {
      const int peer = (rank_ + distance) % size_;
      const Range theirs = job.slice(peer).piece(offset, limit);
      sources[peer] = &inbox_[peer * limit];
      swap_with(peer, job.input + theirs.begin, theirs.bytes, &inbox_[peer * limit], own.bytes);
    }
    wait();
    if (own.bytes > 0) job.reduce(sources, {job.reduced() + offset}, own.bytes);
  }

  void share_piece(const CpuCollective& job, size_t offset, size_t limit) {
    if (job.is(Kind::broadcast)) {
      const Range all = job.slice(job.collective.root).piece(offset, limit);
      check_mpi(MPI_Ibcast(job.output + all.begin, static_cast<int>(all.bytes), MPI_BYTE,
                           job.collective.root, comm_, &requests_.emplace_back()));
      return wait();
    }
    const Range own = job.slice(rank_).piece(offset, limit);
    for (int distance = 1; distance < size_; ++distance) {
      const int peer = (rank_ + distance) % size_;
      const Range theirs = job.slice(peer).piece(offset, limit);
      swap_with(peer, job.output + own.begin, own.bytes, job.output + theirs.begin, theirs.bytes);
    }
    wait();
  }

  void swap_with(int peer, const std::byte* out, size_t out_bytes, std::byte* in, size_t in_bytes) {
    const size_t limit = one_host_ ? kRound : kEager;
    for (size_t offset = 0; offset < in_bytes; offset += limit) {
      check_mpi(MPI_Irecv(in + offset, static_cast<int>(std::min(limit, in_bytes - offset)),
                          MPI_BYTE, peer, 0, comm_, &requests_.emplace_back()));
    }
    for (size_t offset = 0; offset < out_bytes; offset += limit) {
      check_mpi(MPI_Isend(out + offset, static_cast<int>(std::min(limit, out_bytes - offset)),
                          MPI_BYTE, peer, 0, comm_, &requests_.emplace_back()));
    }
  }

  // Between hosts the network's buffers go on working while this thread sleeps.
  void wait() {
    const auto spin_until = Clock::now() + 100us;
    for (int done = 0; done == 0;) {
      if (!one_host_ && Clock::now() > spin_until) std::this_thread::sleep_for(150us);
      alarm_.check();
      check_mpi(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done,
                            MPI_STATUSES_IGNORE));
    }
    requests_.clear();
  }

  const Alarm& alarm_;
  bool one_host_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  int thread_support_ = MPI_THREAD_SINGLE;
  std::vector<MPI_Request> requests_;
  std::vector<std::byte> inbox_;
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(const Alarm& alarm, bool one_host) {
  return std::make_unique<MpiTransport>(alarm, one_host);
}

}  // namespace lockstep::detail
