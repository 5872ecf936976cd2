// Each row through its experts' matrices. The rows are sorted by expert, and each group goes to the
// product kernel that suits its size, whatever the format of the matrices.
#include "resizable.h"

namespace tp::TP_ISA {
namespace {

// A choice is an element of the experts. These are their places, in the order of their experts.
class Sorted {
 public:
  Sorted(const Index* experts, Index count, Index num_experts)
      : block_((count + num_experts + 2) * sizeof(Index)), starts_(as<Index>(block_.data) + count) {
    Index* const ends = starts_ + 1;
    std::memset(starts_, 0, (num_experts + 2) * sizeof(Index));
    for (Index i = 0; i < count; ++i) ++ends[experts[i] + 1];
    for (Index e = 1; e < num_experts; ++e) ends[e] += ends[e - 1];
    for (Index i = 0; i < count; ++i) as<Index>(block_.data)[ends[experts[i]]++] = i;
  }

  const Index* choices() const { return as<Index>(block_.data); }
  Index start(Index expert) const { return starts_[expert]; }
  Index load(Index expert) const { return starts_[expert + 1] - starts_[expert]; }

 private:
  const Block block_;
  Index* const starts_;
};

// Each task calls a kernel, which then has its thread to itself.
template <class Task>
void run_kernel_tasks(Index count, double total_cost, Task task) {
  const auto alone = [&](Index i) {
    const WorkingAlone scope;
    task(i);
  };
  if (total_cost < 2 * kTaskCost) {
    for (Index i = 0; i < count; ++i) alone(i);
  } else {
    run_tasks(
        count, [](const void* f, Index i) { (*static_cast<decltype(alone)*>(f))(i); }, &alone);
  }
}

// data: as the product kernels take them (dense x, weights, dense output, and two more operands
// that have a row for each of the weights'), and then the checked experts.
struct ByExperts : Kernel {
  enum { kX, kWeights, kOut, kExperts = 5 };
  static constexpr int kMostTiers = 4;
  static constexpr Index kMostRows = 768, kMostResultBytes = 1 << 20, kColumnUnit = 64;

  // Each `sharing` choices take one row of x.
  const Index count, sharing, num_experts, columns, depth, x_bytes, out_size;
  // How each operand moves, in bytes, from expert to expert and from column to column.
  const Loop steps;
  // A kernel gives the same bits however its columns are cut, unless one operand can make it redo a
  // whole piece in another way. Then the pieces may not follow from the threads.
  const bool may_redo;
  struct Tier {
    Index most_rows;
    Resizable product;
  } tiers[kMostTiers];
  int last_tier = -1;

  explicit ByExperts(const Request& r)
      : count(r.integer("count")),
        sharing(r.integer("sharing")),
        num_experts(r.integer("num_experts")),
        columns(r.integer("columns")),
        depth(r.integer("depth")),
        x_bytes(r.integer("x_bytes")),
        out_size(r.integer("out_size")),
        steps(r.loop("steps")),
        may_redo(r.integer("may_redo")) {
    const char* const kernels[] = {"kernel_0", "kernel_1", "kernel_2", "kernel_3"};
    const char* const limits[] = {"most_rows_0", "most_rows_1", "most_rows_2", "most_rows_3"};
    while (last_tier + 1 < kMostTiers && r.has(kernels[last_tier + 1])) {
      Tier& tier = tiers[++last_tier];
      tier.most_rows = r.integer(limits[last_tier]);
      tier.product.choose(r, kernels[last_tier]);
    }
  }

  // Some choices of one expert. Each of its tasks takes `width` columns.
  struct Group {
    Index expert, first, rows, width, first_task;
    int tier;
  };

  double cost_of(Index rows) const { return (rows / 16.0 + 0.5) * columns * depth; }

  Index form_groups(const Sorted& sorted, Group* groups) const {
    Index formed = 0;
    for (Index e = 0, first = 0; e < num_experts; ++e) {
      for (Index parts = blocks_of(kMostRows, sorted.load(e)); parts > 0; --parts) {
        Group& group =
            groups[formed++] = {e, first, (sorted.start(e + 1) - first) / parts, 0, 0, 0};
        while (group.tier < last_tier && group.rows > tiers[group.tier].most_rows) ++group.tier;
        first += group.rows;
      }
    }
    return formed;
  }

  Index width_for(const Group& group, double total_cost) const {
    const Index threads = thread_count();
    const bool by_shape = may_redo && group.tier == last_tier;
    const double tasks = by_shape ? 64 : threads == 1 ? 1 : 4 * threads;
    const double pieces = cost_of(group.rows) / larger(total_cost / tasks, 2 * kTaskCost);
    const Index least = blocks_of(kMostResultBytes, group.rows * columns * out_size);
    const Index width = blocks_of(larger(least, Index(pieces + 0.5)), columns);
    return rounded_up(width, kColumnUnit * (by_shape ? 2 : 1));
  }

  void multiply(char* const* data, const Group& group, const Index* choices, Index column) const {
    const Index width = smaller(group.width, columns - column), rows = group.rows;
    const auto x_of = [&](Index r) { return data[kX] + choices[r] / sharing * x_bytes; };
    const auto out_of = [&](Index r) {
      return data[kOut] + (choices[r] * columns + column) * out_size;
    };
    char* own[kExperts];
    for (int i = 0; i < kExperts; ++i) {
      own[i] = data[i] + group.expert * steps.stride[0][i] + column * steps.stride[1][i];
    }
    const Resizable& product = tiers[group.tier].product;
    if (rows == 1) {
      own[kX] = x_of(0), own[kOut] = out_of(0);
      return product.run(own, {1, width, depth});
    }
    const Index gathered = rounded_up(rows * x_bytes, 64), result_bytes = width * out_size;
    // In few sizes, so that one task finds the block of the last among those that are kept.
    const Block area(
        Index(2) << (63 - __builtin_clzll(larger<Index>(gathered + rows * result_bytes, 1 << 16))));
    own[kX] = area.data, own[kOut] = area.data + gathered;
    for (Index r = 0; r < rows; ++r) std::memcpy(own[kX] + r * x_bytes, x_of(r), x_bytes);
    product.run(own, {rows, width, depth});
    for (Index r = 0; r < rows; ++r) {
      std::memcpy(out_of(r), own[kOut] + r * result_bytes, result_bytes);
    }
  }

  void run(char* const* data) const override {
    const Index most_groups = smaller(count, num_experts) + count / kMostRows;
    const Sorted sorted(as<Index>(data[kExperts]), count, num_experts);
    const Block list(most_groups * sizeof(Group));
    Group* const groups = as<Group>(list.data);
    const Index formed = form_groups(sorted, groups);
    double cost = 0;
    for (Index g = 0; g < formed; ++g) cost += cost_of(groups[g].rows);
    Index tasks = 0;
    for (Index g = 0; g < formed; ++g) {
      groups[g].width = width_for(groups[g], cost), groups[g].first_task = tasks;
      tasks += blocks_of(groups[g].width, columns);
    }
    run_kernel_tasks(tasks, cost, [&](Index i) {
      const Group* group = groups;
      for (Index left = formed; left > 1; left -= left / 2) {
        if (group[left / 2].first_task <= i) group += left / 2;
      }
      const Index column = (i - group->first_task) * group->width;
      multiply(data, *group, sorted.choices() + group->first, column);
    });
  }
};

// The gradient of the weights: for each expert, a packed product as deep as it has choices.
// data: the dense gradient and x, the output, room for both in the experts' order, and the experts.
struct OuterProducts : Kernel {
  enum { kGradient, kX, kOut, kSortedGradient, kSortedX, kExperts };
  const Index count, sharing, num_experts, rows, columns, gradient_size, x_bytes, out_bytes;
  Resizable product;

  explicit OuterProducts(const Request& r)
      : count(r.integer("depth")),
        sharing(r.integer("sharing")),
        num_experts(r.integer("num_experts")),
        rows(r.integer("rows")),
        columns(r.integer("columns")),
        gradient_size(size_of(r.dtype("a_dtype"))),
        x_bytes(columns * size_of(r.dtype("b_dtype"))),
        out_bytes(columns * size_of(r.dtype("c_dtype"))) {
    product.choose(r, "kernel_0");
  }

  void run(char* const* data) const override {
    const Sorted sorted(as<Index>(data[kExperts]), count, num_experts);
    const Index gradient_bytes = rows * gradient_size;
    parallel_ranges(count, rows + columns + 64, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const Index choice = sorted.choices()[i];
        std::memcpy(data[kSortedGradient] + i * gradient_bytes,
                    data[kGradient] + choice * gradient_bytes, gradient_bytes);
        std::memcpy(data[kSortedX] + i * x_bytes, data[kX] + choice / sharing * x_bytes, x_bytes);
      }
    });
    // One expert may have most of the choices, so each is cut, though a piece packs x again.
    const Index height = rounded_up(blocks_of(thread_count(), rows), 192);
    const Index pieces = blocks_of(height, rows);
    const double cost = (count / 16.0 + num_experts) * rows * columns;
    run_kernel_tasks(num_experts * pieces, cost, [&](Index i) {
      const Index expert = i / pieces, row = i % pieces * height,
                  own_rows = smaller(height, rows - row);
      const Index first = sorted.start(expert), depth = sorted.load(expert);
      char* const own[] = {data[kSortedGradient] + first * gradient_bytes + row * gradient_size,
                           data[kSortedX] + first * x_bytes,
                           data[kOut] + (expert * rows + row) * out_bytes};
      if (depth > 0) return product.run(own, {own_rows, columns, depth});
      std::memset(own[kOut], 0, own_rows * out_bytes);
    });
  }
};

}  // namespace

extern const KernelEntry expert_kernels[] = {
    {"by_experts", plain<ByExperts>}, {"by_experts_backward", plain<OuterProducts>}, {}};

}  // namespace tp::TP_ISA
