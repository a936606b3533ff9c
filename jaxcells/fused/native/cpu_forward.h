// The way forward. Each group of samples runs through all steps on its own.
#pragma once

#include "cpu_sweep.h"

namespace cpu {

class Forward : Sweep {
  enum Argument { STATE = SHARED_ARGUMENTS, INITIAL };
  enum Result { YS, LAST, KEPT_STATES, KEPT_DRIVES, DRIVES_OF_STEP };

 public:
  explicit Forward(const ffi::Call& call)
      : Sweep(call),
        first_{call.argument(STATE).data(), PARTS * padded},
        initial_{call.argument(INITIAL).data(), PARTS * padded},
        ys_{call.result(YS).data(), size},
        state_{call.result(LAST).data(), PARTS * padded},
        kept_states_{call.result(KEPT_STATES).data(), PARTS * size},
        kept_drives_{call.result(KEPT_DRIVES).data(), DRIVES * size},
        drives_{call.result(DRIVES_OF_STEP).data(), call.result(DRIVES_OF_STEP).dim(1)} {}

  void run(threads::Pool& pool) const {
    for_each_group(pool, steps, [&](Group group) {
      copy(state_[group.first], first_[group.first], group.count * state_.stride);
      for (int64_t step = 0; step < steps; ++step) advance(group, step);
    });
  }

 private:
  void advance(Group group, int64_t step) const {
    for (int64_t sample = group.first; sample < group.end(); ++sample) {
      if (resets(place(sample, step))) copy(state_[sample], initial_[sample], state_.stride);
    }
    compute_drives(drives_.from(group.first), xs.from(place(group.first, step)).every(steps),
                   state_.from(group.first), group.count);
    for (int64_t sample = group.first; sample < group.end(); ++sample) update(sample, step);
  }

  void update(int64_t sample, int64_t step) const {
    const int64_t here = place(sample, step), ahead = place(sample, min(step + 1, steps - 1));
    const bool kept = keeps(here);
    for (int64_t unit = 0; unit < size; unit += LANES) {
      const Lanes lanes{unit, int(min(LANES, size - unit))}, whole = lanes.whole();
      Floats state[PARTS], drive[DRIVES], own[cell::UNITS + 1], next[PARTS] = {};
      whole.load<PARTS>(state, state_[sample], padded);
      whole.load<DRIVES>(drive, drives_[sample], padded);
      whole.load<cell::UNITS>(own, units, padded);
      if (kept_states_.data) {
        lanes.store<PARTS>(kept_states_[here], size, state);
        lanes.prefetch<PARTS>(kept_states_[ahead], size);
      }
      if (kept_drives_.data) {
        lanes.store<DRIVES>(kept_drives_[here], size, drive);
        lanes.prefetch<DRIVES>(kept_drives_[ahead], size);
      }
      if (kept) {
        cell::update(state, drive, own, next);
        whole.store<PARTS>(state_[sample], padded, next);
      }
      lanes.store<1>(ys_[here], size, next);
      lanes.prefetch<1>(ys_[ahead], size);
    }
  }

  const Rows<const float> first_, initial_;
  const Rows<float> ys_, state_, kept_states_, kept_drives_, drives_;
};

}  // namespace cpu
