// A loop without epochs. Each rank plays Nim against itself: take 1 to 3 stones, and whoever takes
// the last one wins. Games differ in length, so the ranks have different numbers of batches.
#include <future>
#include <iostream>
#include <random>

#include <torch/torch.h>

#include <lockstep/lockstep.h>

namespace {

constexpr int64_t kStones = 12;

/// For each number of stones, the value of each move.
torch::nn::Embedding make_player() { return torch::nn::Embedding(kStones + 1, 3); }

struct Move {
  int64_t stones;
  int64_t choice;
  double value;
};

// Mostly at random, so that every move is tried. A move is as good as it leaves the other badly
// off.
std::vector<Move> play(const torch::Tensor& values, int games, std::mt19937& random) {
  std::vector<Move> moves;
  for (int game = 0; game < games; ++game) {
    for (int64_t stones = kStones; stones > 0;) {
      const int64_t choice =
          std::uniform_int_distribution<int64_t>(0, std::min<int64_t>(stones, 3) - 1)(random);
      const int64_t left = stones - choice - 1;
      moves.push_back(
          {stones, choice, left == 0 ? 1 : -values[left].slice(0, 0, left).max().item<double>()});
      stones = left;
    }
  }
  return moves;
}

}  // namespace

int main() {
  const auto group = lockstep::init_process_group();
  std::mt19937 random(group.seed_per_rank(0));
  auto player = make_player();
  player->to(group.device());
  lockstep::DistributedDataParallel ddp(group, *player);
  lockstep::SGD optimizer(ddp, player->parameters(), 1.0);

  std::vector<Move> moves;
  for (int round = 0; round < 60; ++round) {
    // A thread plays the next games with a frozen copy, while this one learns from the last.
    auto games = std::async(std::launch::async,
                            [&, copy = lockstep::frozen_copy(group, *player, make_player())] {
                              group.bind_thread();
                              return play(copy->weight.cpu(), 8 + (4 * group.rank()), random);
                            });
    while (group.any(!moves.empty())) {
      torch::Tensor loss_sum;  // An idle rank leaves it undefined, with a count of 0.
      int64_t count = 0;
      for (; count < 8 && !moves.empty(); ++count, moves.pop_back()) {
        const auto [stones, choice, value] = moves.back();
        const auto error = (player->weight[stones][choice] - value).square();
        loss_sum = count == 0 ? error : loss_sum + error;
      }
      optimizer.zero_grad();
      ddp.backward(loss_sum, count);
      optimizer.step();
    }
    const auto playing = group.slow_section("playing games");
    moves = games.get();
  }

  // The winning move leaves a multiple of four.
  int right = 0;
  for (int64_t stones = 1; stones <= kStones; ++stones) {
    right += player->weight[stones].slice(0, 0, stones).argmax().item<int64_t>() + 1 == stones % 4
                 ? 1
                 : 0;
  }
  if (group.rank() == 0) std::cout << "found " << right << " of 9 winning moves\n";
}
