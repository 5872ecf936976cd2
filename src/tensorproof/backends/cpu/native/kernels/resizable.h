// A product kernel whose sizes are known only when it runs.
#pragma once

#include "common.h"

namespace tp::TP_ISA {

extern const KernelEntry* const families[];

// A planner's request is gone by then, and needs the interpreter's lock. So the kernel is built
// once to note what it asks, and built again from those answers for each size, which takes a
// fraction of a microsecond.
class Resizable {
 public:
  struct Sizes {
    Index rows, columns, depth;
  };

  // The parameter `choice` names the kernel. It may have no batches.
  void choose(const Request& request, const char* choice) {
    for (const KernelEntry* const* family = families; *family != nullptr; ++family) {
      for (const KernelEntry* entry = *family; entry->name != nullptr; ++entry) {
        if (request.is(choice, entry->name)) build_ = entry->build;
      }
    }
    if (build_ == nullptr) request.refuse();
    delete build_(Answers(*this, {1, 1, request.integer("depth")}, &request));
  }

  void run(char* const* data, Sizes sizes) const {
    const struct Owner {
      const Kernel* kernel;
      ~Owner() { delete kernel; }
    } owner{build_(Answers(*this, sizes, nullptr))};
    owner.kernel->run(data);
  }

 private:
  static constexpr int kMostQuestions = 64;
  enum class Kind { Integer, Has, Is };
  // The names are a kernel's literals, so their addresses tell them apart.
  struct Note {
    Kind kind;
    const char *name, *text;
    Index answer;
  };

  class Answers final : public Request {
   public:
    Answers(const Resizable& owner, Sizes sizes, const Request* planners)
        : owner_(owner), sizes_(sizes), planners_(planners) {}

    Index integer(const char* name) const override {
      if (!__builtin_strcmp(name, "rows")) return sizes_.rows;
      if (!__builtin_strcmp(name, "depth")) return sizes_.depth;
      // The output is dense.
      if (!__builtin_strcmp(name, "columns") || !__builtin_strcmp(name, "c_down"))
        return sizes_.columns;
      return answer(Kind::Integer, name, nullptr, [&] { return planners_->integer(name); });
    }
    double real(const char*) const override { refuse(); }
    DType dtype(const char* name) const override { return DType(integer(name)); }
    Loop loop(const char*) const override { return Loop{0, 1, {}, {}}; }
    bool has(const char* name) const override {
      return answer(Kind::Has, name, nullptr, [&] { return planners_->has(name); });
    }
    bool is(const char* name, const char* text) const override {
      return answer(Kind::Is, name, text, [&] { return planners_->is(name, text); });
    }
    [[noreturn]] void refuse() const override {
      if (planners_ != nullptr) planners_->refuse();
      throw_unplanned();
    }

   private:
    template <class Ask>
    Index answer(Kind kind, const char* name, const char* text, Ask ask) const {
      for (int i = 0; i < owner_.count_; ++i) {
        const Note& note = owner_.notes_[i];
        if (note.name == name && note.kind == kind && note.text == text) return note.answer;
      }
      if (planners_ == nullptr || owner_.count_ == kMostQuestions) refuse();
      return (owner_.notes_[owner_.count_++] = {kind, name, text, ask()}).answer;
    }

    const Resizable& owner_;
    const Sizes sizes_;
    const Request* const planners_;
  };

  Kernel* (*build_)(const Request&) = nullptr;
  // Written only by `choose`.
  mutable Note notes_[kMostQuestions];
  mutable int count_ = 0;
};

}  // namespace tp::TP_ISA
