#include "ops/gemm/joint_shares.h"

#include <cmath>

#include "base/float_mode.h"
#include "plan/quantized.h"

namespace tilemul {
namespace {

// By how much a thread's share may exceed the mean, for the sake of longer streams of weights.
constexpr double kToleratedImbalance = 1.04;

// The cache blocks of quantized rows, each of which meets all the weights before the next does.
Int row_blocks_of(const Plan& plan) {
  return plan.quantizes_a() ? plan.axes[kAxisM].cache_blocks() : 1;
}

}  // namespace

JointShares::JointShares(const std::vector<const Gemm*>& gemms, int threads) {
  const InFloatMode standard;
  for (const Gemm* gemm : gemms) members_.push_back({gemm, 0}), cycles_ += gemm->cycles;
  threads = threads_worth(cycles_, threads);
  cut_cache_blocks(threads);
  Int tasks = 0;
  for (Member& member : members_) {
    while (&members_[member.packing] != &member &&
           !member.gemm->packs_first_input_as(*members_[member.packing].gemm)) {
      ++member.packing;
    }
    tasks += member.gemm->affordable_tasks();
  }

  // One product after another gives the longest streams. Where their cache blocks are too few for
  // even shares of that, each thread takes a part of each product.
  std::vector<Piece> order = sequence(1);
  if (threads > 1) {
    const std::vector<Piece> dealt = sequence(threads);
    if (longest_cycles(cut(order, threads)) >
        kToleratedImbalance * longest_cycles(cut(dealt, threads))) {
      order = dealt;
    }
  }
  work_ = {tasks, cycles_};
  work_.items = threads == 1 ? 1 : round_up(std::max<Int>(work_.task_count(threads), 1), threads);
  tasks_ = cut(order, work_.items);
}

// A product that is worth a whole number of threads is cut for those, and any other for all.
void JointShares::cut_cache_blocks(int threads) {
  const auto worth = [&](const Member& member) { return member.gemm->cycles / cycles_ * threads; };
  const auto is_whole = [&](const Member& member) {
    const double whole = std::round(worth(member));
    return whole * kToleratedImbalance >= worth(member) &&
           whole <= worth(member) * kToleratedImbalance;
  };
  const bool all_whole = cycles_ > 0 && std::all_of(members_.begin(), members_.end(), is_whole);
  Int quantized_outputs = 0;
  for (const Member& member : members_) {
    if (const Plan& plan = member.gemm->plan(); plan.quantizes_a())
      quantized_outputs += plan.axes[kAxisN].extent;
  }
  for (Member& member : members_) {
    const Plan& given = member.gemm->plan();
    const int sharers = all_whole ? std::max(int(std::lround(worth(member))), 1) : threads;
    Plan plan = given;
    if (plan.quantizes_a()) {
      share_quantized(plan, quantized_outputs, threads, sharers);
    } else if (!plan.weights.format && sharers > 1) {
      share_cache_blocks(plan, sharers);
    }
    const auto is_same = [](const Axis& x, const Axis& y) {
      return x.cache_block == y.cache_block;
    };
    if (std::equal(plan.axes.begin(), plan.axes.end(), given.axes.begin(), is_same)) continue;
    member.gemm = copies_.emplace_back(member.gemm->with_cache_blocks_of(plan)).get();
  }
}

// Each round has a part of every member. Those that pack the common input alike follow each other,
// and take turns at each cache block of quantized rows.
std::vector<JointShares::Piece> JointShares::sequence(Int rounds) const {
  std::vector<Piece> pieces;
  const int count = static_cast<int>(members_.size());
  for (Int round = 0; round < rounds; ++round) {
    for (int leader = 0; leader < count; ++leader) {
      const Int row_blocks = row_blocks_of(members_[leader].gemm->plan());
      for (Int part = round * row_blocks; part < (round + 1) * row_blocks; ++part) {
        for (int i = leader; i < count; ++i) {
          if (members_[i].packing != leader) continue;
          const Int items = members_[i].gemm->items(), parts = rounds * row_blocks;
          const Piece piece{i, part_start(items, parts, part), part_start(items, parts, part + 1)};
          if (piece.first < piece.end) pieces.push_back(piece);
        }
      }
    }
  }
  return pieces;
}

// An item belongs to the task in whose share of the cycles its middle lies.
JointShares::Tasks JointShares::cut(const std::vector<Piece>& sequence, Int count) const {
  Tasks tasks{{}, {0}};
  double done = 0;
  for (Piece rest : sequence) {
    const double each = cycles_of({rest.member, 0, 1});
    while (rest.first < rest.end) {
      const Int task = static_cast<Int>(tasks.starts.size());
      const double room = cycles_ * double(task) / double(count) - done;
      Piece taken = rest;
      if (task < count && room < cycles_of(rest))
        taken.end = rest.first + (room > 0 ? std::llround(room / each) : 0);
      if (taken.first < taken.end) tasks.pieces.push_back(taken);
      done += cycles_of(taken), rest.first = taken.end;
      if (rest.first < rest.end) tasks.starts.push_back(static_cast<Int>(tasks.pieces.size()));
    }
  }
  tasks.starts.resize(count + 1, static_cast<Int>(tasks.pieces.size()));
  return tasks;
}

double JointShares::cycles_of(const Piece& piece) const {
  const Gemm& gemm = *members_[piece.member].gemm;
  return gemm.cycles * double(piece.end - piece.first) / double(gemm.items());
}

double JointShares::longest_cycles(const Tasks& tasks) const {
  double longest = 0;
  for (std::size_t task = 0; task + 1 < tasks.starts.size(); ++task) {
    double cycles = 0;
    for (Int i = tasks.starts[task]; i < tasks.starts[task + 1]; ++i)
      cycles += cycles_of(tasks.pieces[i]);
    longest = std::max(longest, cycles);
  }
  return longest;
}

Int JointShares::table_bytes() const {
  Int bytes = tasks_.pieces.size() * sizeof(Piece) + tasks_.starts.size() * sizeof(Int);
  for (const auto& copy : copies_) bytes += copy->table_bytes;
  return bytes;
}

}  // namespace tilemul
