#include "ops/gemm/joint.h"

#include "base/refusal.h"
#include "ops/gemm/joint_shares.h"
#include "threads/scratch.h"

namespace tilemul {
namespace {

// Null unless the part can join the parallel loop.
const Product* joinable(const SharedOperation& part) {
  const auto* product = dynamic_cast<const Product*>(part.get());
  return product && !product->usual_gemm().plan().no_output ? product : nullptr;
}

std::vector<const Gemm*> usual_gemms(const std::vector<SharedOperation>& parts) {
  std::vector<const Gemm*> gemms;
  for (const SharedOperation& part : parts) {
    if (const Product* product = joinable(part)) gemms.push_back(&product->usual_gemm());
  }
  return gemms;
}

class Joint : public Operation {
 public:
  Joint(std::vector<SharedOperation> parts, int threads)
      : parts_(std::move(parts)), shares_(usual_gemms(parts_), threads) {
    input_count = 1, extra_output_count = static_cast<int>(parts_.size()) - 1;
    table_bytes = sizeof *this + shares_.table_bytes();
    for (const SharedOperation& part : parts_) {
      products_.push_back(joinable(part));
      input_count += part->input_count - 1;
      cycles += part->cycles, flops += part->flops, table_bytes += part->table_bytes;
      scratch_bytes = std::max(scratch_bytes, part->scratch_bytes);
      workspace_bytes = std::max(workspace_bytes, part->workspace_bytes);
    }
    Int common_bytes = 0;
    for (const JointShares::Member& member : shares_.members()) {
      thread_bytes_ = std::max(thread_bytes_, member.gemm->thread_bytes());
      common_bytes += member.gemm->scratch_bytes - member.gemm->thread_bytes();
    }
    scratch_bytes = std::max(scratch_bytes, thread_bytes_ + common_bytes);
  }

  void run(const Arguments& arguments) const override { Run(*this, arguments).start_next(); }

  std::string describe() const override {
    return std::to_string(shares_.members().size()) + " of " + std::to_string(parts_.size()) +
           " products joined, in " + std::to_string(shares_.work().items) + " tasks";
  }

 private:
  // Each product's run is suspended where it would run its Gemm, and starts the next from there.
  // After the last, all the Gemms run together, and the products then resume with their checks.
  class Run final : Product::Runner {
   public:
    Run(const Joint& joint, const Arguments& arguments)
        : joint_(joint), arguments_(arguments), next_input_(arguments.inputs + 1) {}

    void start_next() {
      if (started_ == joint_.parts_.size()) return joint_.multiply(running_, arguments_.threads);
      const std::size_t index = started_++;
      const Operation& part = *joint_.parts_[index];
      ShortList<char*> inputs{arguments_.inputs[0]};
      while (inputs.size() < part.input_count) inputs.push_back(*next_input_++);
      Arguments own = arguments_;
      own.inputs = inputs.begin(), own.extra_outputs = nullptr;
      if (index > 0)
        own.out = arguments_.extra_outputs[index - 1], own.alpha = kOne, own.beta = kZero;

      const Product* const product = joint_.products_[index];
      if (!product) return part.run(own), start_next();
      const int member = running_.size();
      running_.push_back(nullptr);
      product->run_with(*this, *joint_.shares_.members()[member].gemm, own);
      if (!running_[member]) start_next();  // it has taken another way
    }

   private:
    void run(const Gemm& gemm, const Arguments& arguments, InputError* error) override {
      Gemm::Running running(gemm, arguments);
      running.error = error, running_.back() = &running;
      start_next();
    }

    const Joint& joint_;
    const Arguments& arguments_;
    char* const* next_input_;
    std::size_t started_ = 0;
    ShortList<Gemm::Running*> running_;  // by member
  };

  void multiply(const ShortList<Gemm::Running*>& running, int threads) const {
    const std::vector<JointShares::Member>& members = shares_.members();
    const auto each_running = [&](auto visit) {
      for (int i = 0; i < running.size(); ++i) {
        if (running[i]) visit(*members[i].gemm, *running[i]);
      }
    };
    Int bytes = 0;
    each_running([&](const Gemm& gemm, Gemm::Running&) { bytes += gemm.common_bytes(threads); });
    const Scratch common(bytes);
    char* room = common.data();
    each_running([&](const Gemm& gemm, Gemm::Running& run) {
      gemm.lend_common(run, room, threads), room += gemm.common_bytes(threads);
    });

    // The members take turns in a thread's scratch, after which it notes whose turn it was last.
    const Int note = round_up(thread_bytes_, sizeof(int));
    shares_.work().share(threads, note + sizeof(int), [&](Int first, Int end, Worker& worker) {
      int& last = *reinterpret_cast<int*>(worker.scratch + note);
      if (worker.is_new) last = -1;
      shares_.visit_tasks(first, end, [&](const JointShares::Piece& piece) {
        if (!running[piece.member]) return;
        const auto& [gemm, packing] = members[piece.member];
        if (last != piece.member)
          gemm->clear_scratch(worker.scratch, last >= 0 && members[last].packing == packing);
        last = piece.member;
        Prefetcher prefetcher;
        gemm->run_items(*running[piece.member], piece.first, piece.end, worker, prefetcher);
      });
    });
    each_running([&](const Gemm& gemm, Gemm::Running& run) {
      if (run.partial_sums) gemm.add_partial_sums(run, threads);
    });
  }

  const std::vector<SharedOperation> parts_;
  std::vector<const Product*> products_;  // by part; null for one that runs by itself
  const JointShares shares_;
  Int thread_bytes_ = 0;
};

}  // namespace

SharedOperation make_joint(std::vector<SharedOperation> parts, int threads) {
  // A run keeps a few frames on the stack for each part.
  constexpr std::size_t kMostParts = 64;
  if (parts.empty() || parts.size() > kMostParts)
    refuse("a joint operation has from 1 to ", kMostParts, " parts, not ", parts.size());
  for (const SharedOperation& part : parts) {
    if (part->input_count < 1 || part->extra_output_count > 0)
      refuse("each part of a joint operation needs an input, and only one result");
  }
  if (parts.size() == 1) return parts[0];
  return std::make_shared<Joint>(std::move(parts), threads);
}

}  // namespace tilemul
