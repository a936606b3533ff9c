// The way forward. Each group of samples runs through all steps on its own.
#include "cpu_sweep.h"

namespace cpu {

class Forward : public Sweep {
  enum Argument { STATE = SHARED_ARGUMENTS, INITIAL };
  enum Result { YS, LAST, KEPT_STATES, KEPT_DRIVES };

 public:
  explicit Forward(const ffi::Call& call)
      : Sweep(call),
        first_{call.argument(STATE).data(), PARTS * size},
        initial_{call.argument(INITIAL).data(), PARTS * size},
        ys_{in_huge_pages(call.result(YS)), size},
        last_{call.result(LAST).data(), PARTS * size},
        kept_states_{in_huge_pages(call.result(KEPT_STATES)), PARTS * size},
        kept_drives_{in_huge_pages(call.result(KEPT_DRIVES)), DRIVES * size} {}

  void run() const {
    const int64_t threads = threads_for(1), groups = groups_for(threads);
    pool.for_each(1, groups, threads, [&](int64_t, int64_t group) {
      run_group(Range::part(group, groups, batch));
    });
  }

 private:
  void run_group(Range samples) const {
    const int64_t length = ROWS / samples.count;
    Scratch scratch;
    const Rows<float> x = scratch.take(ROWS, inputs), drives = scratch.take(ROWS, DRIVES * padded);
    const Rows<float> h = scratch.take(samples.count, size);
    const Rows<float> states = scratch.take(samples.count, PARTS * size);
    Floats* const held = held_in(scratch);
    if (scratch.failed) return pool.run_out_of_memory();

    for (int64_t i = 0; i < samples.count; ++i) {
      copy(states[i], first_[samples.first + i], PARTS * size);
    }
    for (int64_t first = 0; first < steps; first += length) {
      const Round round{samples, {first, min(length, steps - first)}};
      for_each_row(round, [&](int64_t row, int64_t, int64_t at) { copy(x[row], xs[at], inputs); });
      start_drives(drives, bias, x, weight_x, round.rows());
      for (int64_t step = first; step < round.steps.end(); ++step) {
        for (int64_t i = 0, sample = samples.first; i < samples.count; ++i, ++sample) {
          if (resets(place(sample, step))) copy(states[i], initial_[sample], PARTS * size);
          scale(h[i], nullptr, gain(sample), states[i], size);
        }
        const Rows<float> own = round.of_step(drives, step);
        add_to_drives(own, h, weight_h, samples.count, rows_ahead(samples, step, length));
        for (int64_t i = 0; i < samples.count; ++i) {
          update(place(samples.first + i, step), states[i], own[i], held);
        }
      }
    }
    for (int64_t i = 0; i < samples.count; ++i) {
      copy(last_[samples.first + i], states[i], PARTS * size);
    }
  }

  Prefetch rows_ahead(Range samples, int64_t step, int64_t length) const {
    const int64_t here = place(samples.first, step);
    Prefetch rows;
    rows.add(xs, place(samples.first, min(step + length, steps - 1)), steps, samples.count);
    rows.add(noises, here, steps, samples.count);
    rows.add(ys_, here, steps, samples.count);
    rows.add(kept_states_, here, steps, samples.count);
    rows.add(kept_drives_, here, steps, samples.count);
    return rows;
  }

  void update(int64_t here, float* state, const float* drives, Floats* held) const {
    if (kept_states_) copy(kept_states_[here], state, PARTS * size);
    for (int d = 0; kept_drives_ && d < DRIVES; ++d) {
      copy(kept_drives_[here] + d * size, drives + d * padded, size);
    }
    if (keeps(here)) {
      cell::update(size, held, {state, size}, {drives, padded}, units, noise(here), {state, size});
    }
    if (ys_) keeps(here) ? copy(ys_[here], state, size) : clear(ys_[here], size);
  }

  const Rows<const float> first_, initial_;
  const Rows<float> ys_, last_, kept_states_, kept_drives_;
};

}  // namespace cpu

JC_HANDLER(forward, cpu::run<cpu::Forward>)
