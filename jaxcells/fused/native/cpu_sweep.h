// What all passes share. The arrays are described in cpu.py and backend.py.
#pragma once

#include "cpu_product.h"
#include "cpu_units.h"
#include "threads.h"
// After the functions that it calls.
#include "cell.h"

namespace cpu {

using cell::DRIVES;
using cell::GATES;
using cell::PARTS;

// The first GATES drives read x, and the last GATES read h.
constexpr int FIRST_H_DRIVE = DRIVES - GATES;

// A few steps of a few samples, with a row for each pair. A product that waits for no earlier step
// takes all those rows at once.
struct Round {
  Range samples, steps;

  int64_t rows() const { return samples.count * steps.count; }

  int64_t row(int64_t sample, int64_t step) const {
    return (sample - samples.first) * steps.count + step - steps.first;
  }

  template <class T>
  Rows<T> of_step(Rows<T> all, int64_t step) const {
    return all.from(step - steps.first).every(steps.count);
  }
};

struct Sweep {
  enum Argument { WEIGHT_X, WEIGHT_H, BIAS, UNITS, XS, KEEP, RESET, GAIN, NOISE, SHARED_ARGUMENTS };

  // One thread takes so many rows through a product. With more, their drives leave the cache; with
  // fewer, it waits for the weights.
  static constexpr int64_t ROWS = 48;

  explicit Sweep(const ffi::Call& call)
      : pool(call),
        batch(call.argument(XS).dim(0)),
        steps(call.argument(XS).dim(1)),
        inputs(call.argument(XS).dim(2)),
        size(call.attribute<int64_t>("size")),
        padded(call.argument(BIAS).dim(1)),
        reverse(call.attribute<bool>("reverse")),
        weight_x{call.argument(WEIGHT_X).data(), inputs, GATES * padded},
        weight_h{call.argument(WEIGHT_H).data(), size, GATES * padded},
        bias(call.argument(BIAS).data()),
        units{call.argument(UNITS).data(), size},
        xs{call.argument(XS).data(), inputs},
        gains{call.argument(GAIN).data(), size},
        keep(call.argument(KEEP).data<bool>()),
        reset(call.argument(RESET).data<bool>()),
        noises{call.argument(NOISE).data<bool>(), cell::NOISES * size} {}

  // Where a sample's step is, in the arrays that have a row for each.
  int64_t place(int64_t sample, int64_t step) const {
    return sample * steps + (reverse ? steps - 1 - step : step);
  }

  bool keeps(int64_t place) const { return !keep || keep[place]; }
  bool resets(int64_t place) const { return reset && reset[place]; }
  const float* gain(int64_t sample) const { return gains ? gains[sample] : nullptr; }
  Rows<const bool> noise(int64_t place) const { return {noises[place], size}; }

  // Room for what the stages of the cell's functions hand on.
  Floats* held_in(Scratch& scratch) const {
    return reinterpret_cast<Floats*>(scratch.take(1, cell::HELD * padded).data);
  }

  // The threads that so many passes over the batch are worth. The gates cost as much as 32 inputs.
  int64_t threads_for(int64_t passes) const {
    return pool.threads_for(passes * steps * batch * GATES * padded * (inputs + size + 32));
  }

  // Into how many groups the samples are split, so that each thread has as many as any other.
  int64_t groups_for(int64_t threads, int64_t largest = ROWS) const {
    return min(batch, threads * ceil_div(batch, threads * largest));
  }

  template <class Body>
  void for_each_row(Round round, const Body& body) const {
    for (int64_t sample = round.samples.first, row = 0; sample < round.samples.end(); ++sample) {
      for (int64_t step = round.steps.first; step < round.steps.end(); ++step) {
        body(row++, sample, place(sample, step));
      }
    }
  }

  // drives = bias + weight x; either may be without data.
  void start_drives(Rows<float> drives, const float* bias, Rows<const float> x,
                    const Panels& weight, int64_t rows) const {
    if (weight.data) multiply({drives, {bias, 0}, x, weight, rows});
    const int64_t done = weight.data ? GATES * padded : 0, rest = DRIVES * padded - done;
    for (int64_t row = 0; rest && row < rows; ++row) {
      bias ? copy(drives[row] + done, bias + done, rest) : clear(drives[row] + done, rest);
    }
  }

  // drives += weight h
  void add_to_drives(Rows<float> drives, Rows<const float> h, const Panels& weight, int64_t rows,
                     const Prefetch& meanwhile = {}) const {
    const Rows<float> reading_h = drives.from(0, FIRST_H_DRIVE * padded);
    multiply({reading_h, reading_h, h, weight, rows}, meanwhile);
  }

  mutable threads::Pool pool;
  const int64_t batch, steps, inputs, size, padded;
  const bool reverse;
  const Panels weight_x, weight_h;
  const float* const bias;
  const Rows<const float> units, xs, gains;
  const bool *const keep, *const reset;
  const Rows<const bool> noises;
};

// A pass that follows the way forward, and reads what that kept.
struct LaterSweep : Sweep {
  enum Argument { KEPT_STATES = SHARED_ARGUMENTS, KEPT_DRIVES, LATER_ARGUMENTS };

  explicit LaterSweep(const ffi::Call& call)
      : Sweep(call),
        kept_states{call.argument(KEPT_STATES).data(), PARTS * size},
        kept_drives{call.argument(KEPT_DRIVES).data(), DRIVES * size} {}

  // What the two products were given in a round, and their results unless those were kept.
  void recall(Round round, Rows<float> x, Rows<float> h, Rows<float> drives) const {
    for_each_row(round, [&](int64_t row, int64_t sample, int64_t place) {
      copy(x[row], xs[place], inputs);
      scale(h[row], nullptr, gain(sample), kept_states[place], size);
    });
    if (kept_drives) return;
    start_drives(drives, bias, x, weight_x, round.rows());
    add_to_drives(drives, h, weight_h, round.rows());
  }

  Rows<const float> drives_at(int64_t place, const float* recalled) const {
    return {kept_drives ? kept_drives[place] : recalled, kept_drives ? size : padded};
  }

  Prefetch record_of(Range samples, int64_t step) const {
    Prefetch rows;
    rows.add(kept_states, place(samples.first, step), steps, samples.count);
    rows.add(noises, place(samples.first, step), steps, samples.count);
    rows.add(kept_drives, place(samples.first, step), steps, samples.count);
    return rows;
  }

  const Rows<const float> kept_states, kept_drives;
};

template <class Pass>
XLA_FFI_Error* run(const ffi::Call& call) {
  const Pass pass(call);
  pass.run();
  return pass.pool.status();
}

}  // namespace cpu
