// How threads share several Gemms that have a common first input.
#pragma once

#include "ops/gemm/gemm.h"

namespace tilemul {

// The items of all the Gemms form one sequence, which is cut into tasks of about equal cost.
class JointShares {
 public:
  JointShares(const std::vector<const Gemm*>& gemms, int threads);

  struct Member {
    const Gemm* gemm;  // the given one, or a copy with other cache blocks along M and N
    int packing;       // equal for those that pack the common input alike
  };
  const std::vector<Member>& members() const { return members_; }
  const Work& work() const { return work_; }  // whose items are the tasks
  Int table_bytes() const;

  // Some items of one member.
  struct Piece {
    int member;
    Int first, end;
  };
  // Calls visit(piece) for all the pieces of these tasks.
  template <class Visit>
  void visit_tasks(Int first, Int end, Visit visit) const {
    for (Int i = tasks_.starts[first]; i < tasks_.starts[end]; ++i) visit(tasks_.pieces[i]);
  }

 private:
  struct Tasks {
    std::vector<Piece> pieces;
    std::vector<Int> starts;  // the first piece of each task, and the end
  };
  void cut_cache_blocks(int threads);
  std::vector<Piece> sequence(Int rounds) const;
  Tasks cut(const std::vector<Piece>& sequence, Int count) const;
  double cycles_of(const Piece& piece) const;
  double longest_cycles(const Tasks& tasks) const;

  std::vector<Member> members_;
  std::vector<std::unique_ptr<const Gemm>> copies_;
  double cycles_ = 0;
  Tasks tasks_;
  Work work_{};
};

}  // namespace tilemul
