// The way back, in rounds of a few steps. In a round, the threads first share the samples, and
// leave the gradients of their drives in a row for each sample and step. Then they share the
// weights, and add those rows to their gradients. So no sum depends on the number of threads.
#pragma once

#include "cpu_sweep.h"

namespace cpu {

class Backward : Sweep {
  enum Argument { BACK_X = SHARED_ARGUMENTS, BACK_H, KEPT_STATES, KEPT_DRIVES, D_YS, D_LAST };
  enum Result {
    D_WEIGHT_X, D_WEIGHT_H, D_UNITS, D_XS, D_STATE, D_INITIAL,
    ROUND_X, ROUND_H, ROUND_DRIVES, ROUND_D_X
  };

  struct Round {
    int64_t first, count;  // of its steps

    int64_t row(int64_t sample, int64_t step) const { return sample * count + step - first; }
  };

  // The gradient of one affine map, as panels. The last of its rows is that of the bias.
  struct Map {
    static constexpr int64_t BLOCK = 264;  // rows in one piece of work

    float* gradient;
    int64_t rows;
    Rows<float> given;  // what the map was applied to, and a 1
    int first_drive;

    int64_t blocks() const { return ceil_div(rows, BLOCK); }
  };

 public:
  explicit Backward(const ffi::Call& call)
      : Sweep(call),
        steps_of_round_(call.result(ROUND_DRIVES).dim(1)),
        kept_states_{call.argument(KEPT_STATES).data(), PARTS * size},
        kept_drives_{call.argument(KEPT_DRIVES).data(), DRIVES * size},
        d_ys_{call.argument(D_YS).data(), size},
        d_last_{call.argument(D_LAST).data(), PARTS * padded},
        d_units_{call.result(D_UNITS).data(), cell::TRAINED_UNITS * padded},
        d_xs_{call.result(D_XS).data(), inputs},
        d_state_{call.result(D_STATE).data(), PARTS * padded},
        d_initial_{call.result(D_INITIAL).data(), PARTS * padded},
        drives_(rows_of(call.result(ROUND_DRIVES))),
        d_x_(rows_of(call.result(ROUND_D_X))),
        back_x_{call.argument(BACK_X).data(), GATES * padded, d_x_.stride},
        back_h_{call.argument(BACK_H).data(), GATES * padded, padded},
        of_x_{call.result(D_WEIGHT_X).data(), inputs + 1, rows_of(call.result(ROUND_X)), 0},
        of_h_{call.result(D_WEIGHT_H).data(), size + 1, rows_of(call.result(ROUND_H)),
              FIRST_H_DRIVE} {}

  void run(threads::Pool& pool) const {
    copy(d_state_.data, d_last_.data, batch * d_state_.stride);
    clear(d_units_.data, batch * d_units_.stride);
    if (reset) clear(d_initial_.data, batch * d_initial_.stride);
    for (int64_t end = steps; end > 0; end -= steps_of_round_) {
      const int64_t count = min(steps_of_round_, end);
      const Round round{end - count, count};
      for_each_group(pool, count, [&](Group group) { go_back(group, round); });
      add_to_weights(pool, round);
    }
  }

 private:
  static Rows<float> rows_of(ffi::Buffer buffer) { return {buffer.data(), buffer.dim(2)}; }

  void go_back(Group group, Round round) const {
    const int64_t first_row = round.row(group.first, round.first), rows = group.count * round.count;
    for_each_row(group, round, [&](int64_t row, int64_t place) {
      copy(of_x_.given[row], xs[place], inputs);
      copy(of_h_.given[row], kept_states_[place], size);
      of_x_.given[row][inputs] = of_h_.given[row][size] = 1;
    });
    if (!kept_drives_.data) {
      compute_drives(drives_.from(first_row), of_x_.given.from(first_row),
                     of_h_.given.from(first_row), rows);
    }
    for (int64_t step = round.first + round.count - 1; step >= round.first; --step) {
      retreat(group, step, drives_.from(round.row(group.first, step)).every(round.count));
    }
    if (d_xs_.data) {
      multiply(d_x_.from(first_row), {}, drives_.from(first_row), back_x_, rows);
      for_each_row(group, round,
                   [&](int64_t row, int64_t place) { copy(d_xs_[place], d_x_[row], inputs); });
    }
  }

  template <class Body>
  void for_each_row(Group group, Round round, const Body& body) const {
    for (int64_t sample = group.first; sample < group.end(); ++sample) {
      for (int64_t step = round.first; step < round.first + round.count; ++step) {
        body(round.row(sample, step), place(sample, step));
      }
    }
  }

  void retreat(Group group, int64_t step, Rows<float> drives) const {
    for (int64_t i = 0; i < group.count; ++i) pull_back(group.first + i, step, drives[i]);
    const Rows<float> d_h = d_state_.from(group.first);
    multiply(d_h, d_h, drives.from(0, FIRST_H_DRIVE * padded), back_h_, group.count);
    for (int64_t sample = group.first; sample < group.end(); ++sample) {
      if (!resets(place(sample, step))) continue;
      for (int64_t i = 0; i < d_state_.stride; i += LANES) {
        add_to(d_initial_[sample] + i, simd::load(d_state_[sample] + i));
      }
      clear(d_state_[sample], d_state_.stride);
    }
  }

  // `drives` holds the drives unless they were kept, and receives their gradients.
  void pull_back(int64_t sample, int64_t step, float* drives) const {
    const int64_t here = place(sample, step), ahead = place(sample, step ? step - 1 : 0);
    const bool kept = keeps(here);
    for (int64_t unit = 0; unit < size; unit += LANES) {
      const Lanes lanes{unit, int(min(LANES, size - unit))}, whole = lanes.whole();
      Floats state[PARTS], drive[DRIVES], own[cell::UNITS + 1], d_next[PARTS] = {};
      lanes.load<PARTS>(state, kept_states_[here], size);
      lanes.prefetch<PARTS>(kept_states_[ahead], size);
      if (kept_drives_.data) {
        lanes.load<DRIVES>(drive, kept_drives_[here], size);
        lanes.prefetch<DRIVES>(kept_drives_[ahead], size);
      } else {
        whole.load<DRIVES>(drive, drives, padded);
      }
      whole.load<cell::UNITS>(own, units, padded);
      if (kept) {
        whole.load<PARTS>(d_next, d_state_[sample], padded);
        d_next[0] += simd::load(d_ys_[here] + unit, lanes.count);
      }
      lanes.prefetch<1>(d_ys_[ahead], size);

      Floats d_state[PARTS], d_drive[DRIVES], d_own[cell::TRAINED_UNITS + 1];
      cell::pullback(state, drive, own, d_next, d_state, d_drive, d_own);
      if (!kept) {
        JC_UNROLL for (int p = 0; p < PARTS; ++p) {
          d_state[p] += simd::load(d_state_[sample] + p * padded + unit);
        }
      }
      whole.store<PARTS>(d_state_[sample], padded, d_state);
      lanes.store<DRIVES>(drives, padded, d_drive);
      JC_UNROLL for (int u = 0; u < cell::TRAINED_UNITS; ++u) {
        add_to(d_units_[sample] + u * padded + unit, d_own[u]);
      }
    }
    // The products sum over the padding too.
    for (int d = 0; d < DRIVES; ++d) clear(drives + d * padded + size, padded - size);
  }

  static JC_INLINE void add_to(float* sum, Floats term) {
    simd::store(sum, simd::load(sum) + term);
  }

  void add_to_weights(threads::Pool& pool, Round round) const {
    const int64_t panels = ceil_div(GATES * padded, PANEL), pieces_of_h = panels * of_h_.blocks();
    const int64_t threads = pool.threads_for(round.count * work_of_step());
    pool.for_each(pieces_of_h + panels * of_x_.blocks(), threads, [&](int64_t piece) {
      const Map& map = piece < pieces_of_h ? of_h_ : of_x_;
      if (piece >= pieces_of_h) piece -= pieces_of_h;
      const int64_t column = piece % panels * PANEL, block = piece / panels;
      const int64_t row = map.rows * block / map.blocks();
      const int64_t rows = map.rows * (block + 1) / map.blocks() - row;
      const Rows<float> sums{map.gradient + column * map.rows + row * PANEL, PANEL};
      if (round.first + round.count == steps) clear(sums.data, rows * PANEL);
      const Product product{sums, sums, {map.given[0] + row, 1},
                            drives_.from(0, map.first_drive * padded + column), map.given.stride};
      multiply_panel(product, rows, batch * round.count, min(PANEL, GATES * padded - column));
    });
  }

  const int64_t steps_of_round_;
  const Rows<const float> kept_states_, kept_drives_, d_ys_, d_last_;
  const Rows<float> d_units_, d_xs_, d_state_, d_initial_, drives_, d_x_;
  const Panels back_x_, back_h_;
  const Map of_x_, of_h_;
};

}  // namespace cpu
