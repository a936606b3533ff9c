// The way back, in rounds of a few steps. Threads share the samples of a round, and leave the
// gradients of the drives in a row for each sample and step. During the next round they also share
// the weights, and add those rows to their gradients. So no sum depends on the number of threads.
#include "cpu_sweep.h"

namespace cpu {

class Backward : public LaterSweep {
  enum Argument { BACK_X = LATER_ARGUMENTS, BACK_H, D_YS, D_LAST };
  enum Result {
    D_WEIGHT_X, D_WEIGHT_H, D_BIAS, D_UNITS, D_XS, D_STATE, D_INITIAL,
    ROUND_X, ROUND_H, ROUND_DRIVES  // each for two rounds, which take turns
  };

  // One piece of work on the weights takes so many units of one drive.
  static constexpr int64_t UNITS_OF_PIECE = 96;

  // The scratch of a group.
  struct Work {
    Rows<float> d_h, spare;
    Floats* held;
  };

 public:
  explicit Backward(const ffi::Call& call)
      : LaterSweep(call),
        length_(call.result(ROUND_DRIVES).dim(2)),
        columns_of_x_(ceil_div(inputs, LINE) * LINE),
        back_x_{call.argument(BACK_X).data(), GATES * padded, columns_of_x_},
        back_h_{call.argument(BACK_H).data(), GATES * padded, padded},
        d_ys_{call.argument(D_YS).data(), size},
        d_last_{call.argument(D_LAST).data(), PARTS * size},
        d_weight_x_{call.result(D_WEIGHT_X).data(), columns_of_x_},
        d_weight_h_{call.result(D_WEIGHT_H).data(), padded},
        d_bias_{call.result(D_BIAS).data(), size},
        d_units_{call.result(D_UNITS).data(), cell::TRAINED_UNITS * size},
        d_xs_{in_huge_pages(call.result(D_XS)), inputs},
        d_state_{call.result(D_STATE).data(), PARTS * size},
        d_initial_{call.result(D_INITIAL).data(), PARTS * size},
        x_{call.result(ROUND_X).data(), batch * length_ * columns_of_x_},
        h_{call.result(ROUND_H).data(), batch * length_ * padded},
        drives_{call.result(ROUND_DRIVES).data(), call.result(ROUND_DRIVES).dim(3)} {}

  void run() const {
    copy(d_state_.data, d_last_.data, batch * d_state_.stride);
    clear(d_units_.data, batch * d_units_.stride);
    if (reset) clear(d_initial_.data, batch * d_initial_.stride);
    const int64_t threads = threads_for(2), groups = groups_for(threads);
    const int64_t rounds = ceil_div(steps, length_), blocks = ceil_div(size, UNITS_OF_PIECE);
    const int64_t pieces = d_bias_ ? DRIVES * blocks : 0;
    pool.for_each(rounds + 1, groups + pieces, threads, [&](int64_t round, int64_t item) {
      if (item < groups) {
        if (round < rounds) go_back(Range::part(item, groups, batch), round);
      } else if (round > 0) {
        const int64_t piece = item - groups;
        add_to_weights(piece / blocks, Range::part(piece % blocks, blocks, size), round - 1);
      }
    });
  }

 private:
  Range steps_of(int64_t round) const {
    const int64_t end = steps - round * length_, count = min(length_, end);
    return {end - count, count};
  }

  Rows<float> drives_of(int64_t round) const { return drives_.from(round % 2 * batch * length_); }

  void go_back(Range samples, int64_t index) const {
    const Round round{samples, steps_of(index)};
    const int64_t first_row = samples.first * round.steps.count;
    const Rows<float> drives = drives_of(index).from(first_row);
    Scratch scratch;
    const Rows<float> x = scratch.take(round.rows(), columns_of_x_);
    const Rows<float> h = scratch.take(round.rows(), padded);
    const Work work{scratch.take(samples.count, padded), scratch.take(PARTS, size),
                    held_in(scratch)};
    if (scratch.failed) return pool.run_out_of_memory();

    recall(round, x, h, drives);
    for (int64_t row = 0; d_bias_ && row < round.rows(); ++row) {
      put_in_panels(x_[index % 2], first_row + row, x[row], inputs);
      put_in_panels(h_[index % 2], first_row + row, h[row], size);
    }
    for (int64_t step = round.steps.end() - 1; step >= round.steps.first; --step) {
      retreat(samples, step, round.of_step(drives, step), work);
    }
    if (d_xs_) {
      multiply({x, {}, drives, back_x_, round.rows()});
      for_each_row(round,
                   [&](int64_t row, int64_t, int64_t at) { copy(d_xs_[at], x[row], inputs); });
    }
  }

  void put_in_panels(float* panels, int64_t row, const float* values, int64_t count) const {
    for (int64_t column = 0; column < count; column += LINE) {
      float* line = panels + column * batch * length_ + row * LINE;
      JC_UNROLL for (int lane = 0; lane < LINE; lane += LANES) {
        const int lanes = max(0, min(LANES, count - column - lane));
        simd::store(line + lane, simd::load(values + column + lane, lanes));
      }
    }
  }

  void retreat(Range samples, int64_t step, Rows<float> drives, const Work& work) const {
    const Rows<float> d_h = work.d_h;
    for (int64_t i = 0; i < samples.count; ++i) pull_back(samples.first + i, step, drives[i], work);
    const int64_t before = max(step - 1, 0), earlier = max(step - length_, 0);
    Prefetch ahead = record_of(samples, before);
    ahead.add(d_ys_, place(samples.first, before), steps, samples.count);
    ahead.add(xs, place(samples.first, earlier), steps, samples.count);
    multiply({d_h, {}, drives.from(0, FIRST_H_DRIVE * padded), back_h_, samples.count}, ahead);
    for (int64_t i = 0, sample = samples.first; i < samples.count; ++i, ++sample) {
      scale(d_state_[sample], d_state_[sample], gain(sample), d_h[i], size);
      if (!resets(place(sample, step))) continue;
      add(d_initial_[sample], d_state_[sample], d_state_.stride);
      clear(d_state_[sample], d_state_.stride);
    }
  }

  // `drives` holds the drives unless they were kept, and receives their gradients.
  void pull_back(int64_t sample, int64_t step, float* drives, const Work& work) const {
    const int64_t here = place(sample, step);
    const Rows<float> d_state{d_state_[sample], size}, spare = work.spare;
    // A dropped step pulls back zeros, so that NaN spreads as it does in the scan.
    const Rows<float> d_next = keeps(here) ? d_state : spare;
    keeps(here) ? add(d_state[0], d_ys_[here], size) : clear(spare[0], PARTS * spare.stride);
    cell::pullback(size, work.held, {kept_states[here], size}, drives_at(here, drives), units,
                   noise(here), d_next, d_next, {drives, padded}, {d_units_[sample], size});
    for (int part = 0; !keeps(here) && part < PARTS; ++part) add(d_state[part], spare[part], size);
    // The products sum over the padding too.
    for (int d = 0; d < DRIVES; ++d) clear(drives + d * padded + size, padded - size);
  }

  void add_to_weights(int drive, Range piece, int64_t round) const {
    const int64_t rows = batch * steps_of(round).count;
    const Rows<const float> d_drive = drives_of(round).from(0, drive * padded + piece.first);
    float* d_bias = d_bias_[drive] + piece.first;
    if (!round) clear(d_bias, piece.count);
    for (int64_t row = 0; row < rows; ++row) add(d_bias, d_drive[row], piece.count);

    const auto add_product = [&](Rows<float> gradient, int gate, const float* given) {
      if (gate < 0) return;
      const Rows<float> sums = gradient.from(gate * size + piece.first);
      multiply({sums, round ? sums : Rows<float>{}, {d_drive.data, 1},
                {given, rows, gradient.stride, batch * length_}, piece.count, d_drive.stride});
    };
    add_product(d_weight_x_, cell::x_gate(drive), x_[round % 2]);
    add_product(d_weight_h_, cell::h_gate(drive), h_[round % 2]);
  }

  const int64_t length_, columns_of_x_;
  const Panels back_x_, back_h_;
  const Rows<const float> d_ys_, d_last_;
  const Rows<float> d_weight_x_, d_weight_h_, d_bias_, d_units_, d_xs_, d_state_, d_initial_;
  const Rows<float> x_, h_, drives_;
};

}  // namespace cpu

JC_HANDLER(backward, cpu::run<cpu::Backward>)
