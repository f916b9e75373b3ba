// Which of a matrix's panels each task takes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "memory.h"

namespace selfright::SELFRIGHT_ISA {

// Panels that are read side by side.
struct Panels {
  int operator[](int index) const { return first + index * stride; }

  int first;
  int count = 1;
  int stride = 1;
};

// Cuts the panels into runs, one for each thread, and each run into at most `streams` parts. A
// group has one panel of each part, so the next group carries on where each stream left off.
class PanelGroups {
 public:
  PanelGroups(int panels, int threads, int streams)
      : panels_(panels),
        runs_(streams == 1 ? 1 : std::min(threads, panels)),
        per_run_(divide_up(divide_up(panels, runs_), streams)) {}

  int size() const { return runs_ * per_run_; }

  Panels operator[](int group) const {
    if (per_run_ == panels_) return {group};
    const int64_t run = group / per_run_;
    const int first = int(panels_ * run / runs_) + group % per_run_;
    const int end = int(panels_ * (run + 1) / runs_);
    return {first, divide_up(end - first, per_run_), per_run_};
  }

 private:
  int panels_;
  int runs_;
  int per_run_;
};

}  // namespace selfright::SELFRIGHT_ISA
