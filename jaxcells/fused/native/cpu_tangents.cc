// Forward mode, in several directions at once. All directions share the recurrent weights, so they
// are further rows of one product, and they share the values of the gates too.
#include "cpu_sweep.h"

namespace cpu {

class Tangents : public LaterSweep {
  enum Argument {
    T_WEIGHT_X = LATER_ARGUMENTS, T_WEIGHT_H, T_BIAS, T_UNITS, T_XS, T_STATE, T_INITIAL
  };
  enum Result { T_YS, T_LAST };

  // With fewer rows than this, the recurrent product waits for its weights.
  static constexpr int64_t FEWEST_ROWS = 12;

  // The scratch of a group. That of tangents has its samples' rows for each direction in turn.
  struct Group {
    Range samples, directions;
    Rows<float> x, h, drives, t_states, t_h, t_drives;
    Floats* held;

    int64_t rows() const { return samples.count * directions.count; }
  };

 public:
  explicit Tangents(const ffi::Call& call)
      : LaterSweep(call),
        directions_(call.argument(T_STATE).dim(1)),
        t_weight_x_{call.argument(T_WEIGHT_X).data(), inputs, GATES * padded},
        t_weight_h_{call.argument(T_WEIGHT_H).data(), size, GATES * padded},
        t_bias_{call.argument(T_BIAS).data(), DRIVES * padded},
        t_units_{call.argument(T_UNITS).data(), call.argument(T_UNITS).size() / directions_},
        t_xs_{call.argument(T_XS).data(), inputs},
        t_first_{call.argument(T_STATE).data(), PARTS * size},
        t_initial_{call.argument(T_INITIAL).data(), PARTS * size},
        t_ys_{in_huge_pages(call.result(T_YS)), size},
        t_last_{call.result(T_LAST).data(), PARTS * size} {}

  void run() const {
    const int64_t threads = threads_for(2 * directions_);
    // A direction with weights of its own wants many samples. Others want to share few samples.
    const int64_t most = weights_move() ? ceil_div(FEWEST_ROWS, batch) : ROWS;
    const int64_t blocks =
        min(directions_, max(ceil_div(directions_, most), ceil_div(threads, batch)));
    const int64_t groups =
        groups_for(ceil_div(threads, blocks), ROWS / ceil_div(directions_, blocks));
    pool.for_each(1, groups * blocks, threads, [&](int64_t, int64_t item) {
      run_group(Range::part(item % groups, groups, batch),
                Range::part(item / groups, blocks, directions_));
    });
  }

 private:
  bool weights_move() const { return t_weight_x_.data || t_weight_h_.data; }

  // Where the tangent of a sample's step is.
  int64_t place_of(int64_t sample, int64_t direction, int64_t step) const {
    return place(sample * directions_ + direction, step);
  }

  template <class Body>
  void for_each_tangent(const Group& group, const Body& body) const {
    for (int64_t k = group.directions.first, row = 0; k < group.directions.end(); ++k) {
      for (int64_t sample = group.samples.first; sample < group.samples.end(); ++sample) {
        body(row++, sample, k);
      }
    }
  }

  void run_group(Range samples, Range directions) const {
    const int64_t rows = samples.count * directions.count;
    const int64_t length = ROWS / (weights_move() ? samples.count : rows);
    Scratch scratch;
    const Group group{samples,
                      directions,
                      scratch.take(ROWS, inputs),
                      scratch.take(ROWS, size),
                      scratch.take(kept_drives ? 0 : ROWS, DRIVES * padded),
                      scratch.take(rows, PARTS * size),
                      scratch.take(rows, size),
                      scratch.take(rows * length, DRIVES * padded),
                      held_in(scratch)};
    const Rows<float> t_x = scratch.take(t_xs_ ? rows * length : 0, inputs);
    if (scratch.failed) return pool.run_out_of_memory();

    for_each_tangent(group, [&](int64_t row, int64_t sample, int64_t k) {
      copy(group.t_states[row], t_first_[sample * directions_ + k], PARTS * size);
    });
    for (int64_t first = 0; first < steps; first += length) {
      const Round round{samples, {first, min(length, steps - first)}};
      start_round(group, round, t_x);
      for (int64_t step = first; step < round.steps.end(); ++step) advance(group, round, step);
    }
    for_each_tangent(group, [&](int64_t row, int64_t sample, int64_t k) {
      copy(t_last_[sample * directions_ + k], group.t_states[row], PARTS * size);
    });
  }

  // All of the drives' tangents that waits for no earlier step.
  void start_round(const Group& group, Round round, Rows<float> t_x) const {
    if (weights_move() || !kept_drives) recall(round, group.x, group.h, group.drives);
    for (int64_t i = 0, k = group.directions.first; i < group.directions.count; ++i, ++k) {
      const Rows<float> own = group.t_drives.from(i * round.rows());
      start_drives(own, t_bias_ ? t_bias_[k] : nullptr, group.x,
                   t_weight_x_.data ? t_weight_x_[k] : t_weight_x_, round.rows());
      if (t_weight_h_.data) add_to_drives(own, group.h, t_weight_h_[k], round.rows());
    }
    if (!t_xs_) return;
    const Range some = round.steps;
    for_each_tangent(group, [&](int64_t row, int64_t sample, int64_t k) {
      for (int64_t i = 0; i < some.count; ++i) {
        copy(t_x[row * some.count + i], t_xs_[place_of(sample, k, some.first + i)], inputs);
      }
    });
    multiply({group.t_drives, group.t_drives, t_x, weight_x, group.rows() * some.count});
  }

  void advance(const Group& group, Round round, int64_t step) const {
    for_each_tangent(group, [&](int64_t row, int64_t sample, int64_t k) {
      if (resets(place(sample, step))) {
        copy(group.t_states[row], t_initial_[sample * directions_ + k], PARTS * size);
      }
      scale(group.t_h[row], nullptr, gain(sample), group.t_states[row], size);
    });
    const Range samples = group.samples, directions = group.directions;
    const Rows<float> t_drives = round.of_step(group.t_drives, step);
    Prefetch ahead = record_of(samples, min(step + round.steps.count, steps - 1));
    const int64_t first_y = place_of(samples.first, directions.first, step);
    if (samples.count > directions.count) {
      ahead.add(t_ys_, first_y, directions_ * steps, samples.count);
    } else {
      ahead.add(t_ys_, first_y, steps, directions.count);
    }
    add_to_drives(t_drives, group.t_h, weight_h, group.rows(), ahead);

    const int64_t states_apart = samples.count * group.t_states.stride;
    for (int64_t i = 0, sample = samples.first; i < samples.count; ++i, ++sample) {
      const int64_t here = place(sample, step);
      if (!keeps(here)) continue;
      cell::pushforward(size, directions.count, group.held, {kept_states[here], size},
                        drives_at(here, group.drives[round.row(sample, step)]), units, noise(here),
                        {{group.t_states[i], size}, states_apart},
                        {{t_drives[i], padded}, samples.count * t_drives.stride},
                        {{t_units_[directions.first], size}, t_units_.stride},
                        {{group.t_states[i], size}, states_apart});
    }
    if (!t_ys_) return;
    for_each_tangent(group, [&](int64_t row, int64_t sample, int64_t k) {
      float* t_y = t_ys_[place_of(sample, k, step)];
      keeps(place(sample, step)) ? copy(t_y, group.t_states[row], size) : clear(t_y, size);
    });
  }

  const int64_t directions_;
  const Panels t_weight_x_, t_weight_h_;
  const Rows<const float> t_bias_, t_units_, t_xs_, t_first_, t_initial_;
  const Rows<float> t_ys_, t_last_;
};

}  // namespace cpu

JC_HANDLER(tangents, cpu::run<cpu::Tangents>)
